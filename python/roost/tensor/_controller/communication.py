"""Issues the commands in which workers exchange data: reductions, copies and resharding."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import torch

from roost.actor import ProcMesh
from roost.tensor._controller.outbox import Route, outbox
from roost.tensor._controller.streams import (
    Handle,
    Location,
    Stream,
    location_for,
    location_of,
    new_handle,
    note_writes,
)
from roost.tensor._errors import find_call_site
from roost.tensor._groups import WorkerGroup
from roost.tensor._specs import TensorMeta, spec_from
from roost.tensor._workers.reduce import REDUCTIONS, Reduce
from roost.tensor._workers.transfers import Copying, Receive, Resharding, Send


def issue_reduce(
    source: Handle, dims: str | Sequence[str], reduction: str, scatter: bool, out: Handle | None
) -> Handle:
    location = location_for([source] if out is None else [source, out], "reduce", on_any_mesh=True)
    group, meta = location.group, _dense_like(source)
    labels = ((dims,) if isinstance(dims, str) else tuple(dims)) or group.labels
    count = math.prod(group.sizes[group.axis(label)] for label in set(labels))
    _check_reduction(meta, labels, reduction, scatter, count)
    shape = meta.shape
    if scatter != (reduction == "stack"):
        shape = shape[1:] if scatter else (count, *shape)
    wanted = TensorMeta.dense(shape, meta.dtype, meta.device)
    if out is None:
        result = new_handle(location, spec_from(wanted))
    elif (given := _dense_like(out)) != wanted:
        raise ValueError(
            f"the result is {meta.dtype} {shape} on {meta.device}, and does not fit into "
            f"{given.dtype} {given.shape} on {given.device}"
        )
    else:
        note_writes([result := out], "reduce")
    numbers = source.number, meta, result.number, out is not None
    with outbox.lock:
        fields = next(outbox.numbers), group, labels, reduction, bool(scatter)
        outbox.add(location, Reduce(find_call_site(), *fields, *numbers))
    outbox.throttle()
    return result


def _dense_like(handle: Handle) -> TensorMeta:
    meta = handle.spec.meta
    return TensorMeta.dense(meta.shape, meta.dtype, meta.device)


def _check_reduction(
    meta: TensorMeta, labels: Sequence[str], reduction: str, scatter: bool, count: int
) -> None:
    if reduction != "stack" and reduction not in REDUCTIONS:
        raise ValueError(
            f"the reduction is one of {', '.join(REDUCTIONS)} and stack, not {reduction!r}"
        )
    if len(set(labels)) < len(labels):
        raise ValueError(f"a dimension comes twice in {labels}")
    if len(labels) > 1 and (scatter or reduction == "stack"):
        raise ValueError(
            f"stack and scatter take one dimension, not {labels}; join them with `mesh.flatten`"
        )
    if scatter and meta.shape[:1] != (count,):
        raise TypeError(
            f"to scatter over {count} ranks, the first dimension must have that size, and the "
            f"shape is {meta.shape}"
        )
    is_integral = not (meta.dtype.is_floating_point or meta.dtype.is_complex)
    if (
        (reduction == "avg" and is_integral)
        or (reduction.startswith("b") and not is_integral)
        or (reduction in ("min", "max") and meta.dtype.is_complex)
    ):
        raise TypeError(f"{meta.dtype} has no reduction {reduction!r}; convert the tensor first")


def refuse_gradients(tensors: Sequence[torch.Tensor], operation: str) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise TypeError(
            f"{operation} has no gradient. Give it `tensor.detach()`, or call it under "
            "torch.no_grad() or in a torch.autograd.Function"
        )


def issue_copy(handle: Handle, source_mesh: ProcMesh, mesh: ProcMesh, stream: Stream) -> Handle:
    """Copies the value from `source_mesh`, which is a slice of its own mesh, to another mesh."""
    pool, meta = location_for([handle], "to_mesh", on_any_mesh=True).group.pool, _dense_like(handle)
    source, location = WorkerGroup.over(pool, source_mesh._region), location_of(mesh, stream)
    plan = Copying(meta.shape, source, location.group, _counterparts(source, location.group))
    result = new_handle(location, spec_from(meta))
    issue_transfer(plan, handle, result, is_in_place=False)
    return result


def issue_transfer(
    plan: Copying | Resharding, source: Handle, result: Handle, is_in_place: bool
) -> None:
    call_site, meta = find_call_site(), result.spec.meta
    sending = source.location
    route = sending if plan.source == sending.group else Route(plan.source, sending.stream_id)
    with outbox.lock:
        key = next(outbox.numbers)
        outbox.add(route, Send(call_site, key, plan, source.number))
        command = Receive(call_site, key, plan, meta.dtype, meta.device, result.number, is_in_place)
        outbox.add(result.location, command)
    outbox.throttle()


def _counterparts(source: WorkerGroup, target: WorkerGroup) -> tuple[int, ...]:
    indices = range(len(target.ranks))
    theirs = dict(zip(target.labels, target.sizes, strict=True))
    ours = dict(zip(source.labels, source.sizes, strict=True))
    if ours.keys() != theirs.keys() and source.sizes == target.sizes:
        return tuple(indices)
    if any(theirs.get(label, 1) != size for label, size in ours.items()):
        raise ValueError(
            f"to_mesh copies from rank to rank, and the meshes {source} and {target} differ in "
            "size; choose ranks with `slice_mesh`, or use `roost.tensor.Sharded.reshard`"
        )
    if new := [label for label, size in theirs.items() if label not in ours and size > 1]:
        warnings.warn(f"to_mesh broadcasts along the new dimensions {new}", stacklevel=5)
    return tuple(source.index_at(target.position(index)) for index in indices)


def readable_location(handles: Sequence[Handle], operation: str) -> Location:
    """Checks that the values can be read where they are, whichever mesh and stream are active."""
    with handles[0].location.stream.activate():
        return location_for(handles, operation, on_any_mesh=True)
