"""The controller's side of reduce, to_mesh and fetch_shard."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from roost.actor import Future, ProcMesh
from roost.actor._future import resolved
from roost.actor._pickling import Body, unpack
from roost.tensor._commands import Coordinate, Fetch
from roost.tensor._errors import calling_site, checked
from roost.tensor._handles import Handle, new_handle, note_writes, place_for
from roost.tensor._outbox import Route, outbox
from roost.tensor._places import Place, Stream, active, place_of
from roost.tensor._specs import Facts, spec_from
from roost.tensor._team import Team
from roost.tensor._tensor import Tensor, wrap
from roost.tensor._transfers import FOLDS, Copying, Receive, Reduce, Resharding, Send


def reduce_one(
    tensor: Tensor, dims: str | Sequence[str], reduction: str, scatter: bool, out: Tensor | None
) -> Tensor:
    if not isinstance(out, Tensor | None):
        raise TypeError(f"out is a distributed tensor, not a {type(out).__name__}")
    given = [tensor] if out is None else [tensor, out]
    refuse_gradients(given, "reduce")
    place = place_for([each._handle for each in given], "reduce", on_any_mesh=True)
    team = place.team
    labels = ((dims,) if isinstance(dims, str) else tuple(dims)) or team.labels
    count = math.prod(team.sizes[team.axis(label)] for label in set(labels))
    _check_reduction(tensor, labels, reduction, scatter, count)
    shape = tuple(tensor.shape)
    if scatter != (reduction == "stack"):
        shape = shape[1:] if scatter else (count, *shape)
    if out is None:
        result = wrap(new_handle(place, spec_from(Facts.dense(shape, tensor.dtype, tensor.device))))
    elif (out.shape, out.dtype, out.device) != (shape, tensor.dtype, tensor.device):
        raise ValueError(
            f"the result is {tensor.dtype} {shape} on {tensor.device}, and does not fit into "
            f"{out.dtype} {tuple(out.shape)} on {out.device}"
        )
    else:
        note_writes([(result := out)._handle], "reduce")
        torch.autograd.graph.increment_version(out)
    facts = Facts.dense(tensor.shape, tensor.dtype, tensor.device)
    numbers = tensor._handle.number, facts, result._handle.number, out is not None
    with outbox.lock:
        terms = next(outbox.numbers), team, labels, reduction, bool(scatter)
        outbox.add(place, Reduce(calling_site(), *terms, *numbers))
    outbox.pace()
    return result


def _check_reduction(
    tensor: Tensor, labels: Sequence[str], reduction: str, scatter: bool, count: int
) -> None:
    if reduction != "stack" and reduction not in FOLDS:
        raise ValueError(f"the reduction is one of {', '.join(FOLDS)} and stack, not {reduction!r}")
    if len(set(labels)) < len(labels):
        raise ValueError(f"a dimension comes twice in {labels}")
    if len(labels) > 1 and (scatter or reduction == "stack"):
        raise ValueError(
            f"stack and scatter take one dimension, not {labels}; join them with `mesh.flatten`"
        )
    if scatter and tensor.shape[:1] != (count,):
        raise TypeError(
            f"to scatter over {count} ranks, the first dimension must have that size, and the "
            f"shape is {tuple(tensor.shape)}"
        )
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    if (
        (reduction == "avg" and is_whole)
        or (reduction.startswith("b") and not is_whole)
        or (reduction in ("min", "max") and tensor.is_complex())
    ):
        raise TypeError(f"{tensor.dtype} has no reduction {reduction!r}; convert the tensor first")


def refuse_gradients(tensors: Sequence[torch.Tensor], operation: str) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise TypeError(
            f"{operation} has no gradient. Give it `tensor.detach()`, or call it under "
            "torch.no_grad() or in a torch.autograd.Function"
        )


class TensorSlice:
    """A distributed tensor, on only a slice of its mesh."""

    def __init__(self, tensor: Tensor, mesh: ProcMesh) -> None:
        self._tensor = tensor
        self._mesh = mesh

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """The result belongs to `stream`, by default the active one."""
        tensor = self._tensor
        refuse_gradients([tensor], "to_mesh")
        crew = place_for([tensor._handle], "to_mesh", on_any_mesh=True).team.crew
        source, place = Team.over(crew, self._mesh._region), place_of(mesh, stream or active.stream)
        plan = Copying(tuple(tensor.shape), source, place.team, _counterparts(source, place.team))
        facts = Facts.dense(tensor.shape, tensor.dtype, tensor.device)
        result = new_handle(place, spec_from(facts))
        transfer(plan, tensor._handle, result, is_in_place=False)
        return wrap(result)


def transfer(plan: Copying | Resharding, source: Handle, result: Handle, is_in_place: bool) -> None:
    site, facts = calling_site(), result.spec.facts
    sending = source.place
    route = sending if plan.source == sending.team else Route(plan.source, sending.stream_id)
    with outbox.lock:
        key = next(outbox.numbers)
        outbox.add(route, Send(site, key, plan, source.number))
        command = Receive(site, key, plan, facts.dtype, facts.device, result.number, is_in_place)
        outbox.add(result.place, command)
    outbox.pace()


def _counterparts(source: Team, target: Team) -> tuple[int, ...]:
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
        warnings.warn(f"to_mesh broadcasts along the new dimensions {new}", stacklevel=4)
    return tuple(source.index_at(target.position(index)) for index in indices)


def rank_tensor(mesh: ProcMesh, dims: str | Sequence[str]) -> Tensor:
    place = place_of(mesh, active.stream)
    labels = (dims,) if isinstance(dims, str) else tuple(dims)
    for label in labels:
        place.team.axis(label)
    handle = new_handle(place, spec_from(Facts.dense((), torch.int64, torch.device("cpu"))))
    outbox.issue(place, Coordinate(calling_site(), handle.number, place.team, labels))
    return wrap(handle)


def _each(tensors: Any, function: Callable[[Tensor], Any]) -> Any:
    return tree_map_only(Tensor, function, tensors)


def reduce(
    tensors: Any, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> Any:
    """`Tensor.reduce` for each tensor in a tree of lists, tuples and dicts."""
    return _each(tensors, lambda tensor: tensor.reduce(dims, reduction, scatter))


def reduce_(
    tensors: Any, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> Any:
    # Tied weights come twice.
    found = {id(each._handle): each for each in tree_leaves(tensors) if isinstance(each, Tensor)}
    for tensor in found.values():
        tensor.reduce_(dims, reduction, scatter)
    return tensors


def to_mesh(tensors: Any, mesh: ProcMesh, stream: Stream | None = None) -> Any:
    return _each(tensors, lambda tensor: tensor.to_mesh(mesh, stream))


class _SlicedTree:
    def __init__(self, slices: Any) -> None:
        self._slices = slices

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Any:
        return tree_map_only(TensorSlice, lambda each: each.to_mesh(mesh, stream), self._slices)


def slice_mesh(tensors: Any, **dims: int | slice) -> _SlicedTree:
    return _SlicedTree(_each(tensors, lambda tensor: tensor.slice_mesh(**dims)))


def fetch_shard(
    value: Any, shard: Mapping[str, int] | None = None, **coordinates: int
) -> Future[Any]:
    """One rank's values of the distributed tensors in a tree, on the CPU.

    A coordinate that is not given is 0.
    """
    leaves, tree = tree_flatten(value)
    found = [n for n, leaf in enumerate(leaves) if type(getattr(leaf, "_handle", None)) is Handle]
    if not found:
        return resolved(value)
    handles = [leaves[index]._handle for index in found]
    place = readable_place(handles, "fetch_shard")
    position = {**(shard or {}), **coordinates}
    for label, coordinate in position.items():
        if not 0 <= coordinate < place.team.sizes[place.team.axis(label)]:
            raise IndexError(f"{label}={coordinate} is outside the mesh {place.team}")
    for index in found:
        leaves[index] = None

    def convert(bodies: list[Body]) -> Any:
        fetched = dict(zip(found, checked(unpack(bodies[0])), strict=True))
        return tree_unflatten([fetched.get(n, leaf) for n, leaf in enumerate(leaves)], tree)

    rank = place.team.ranks[place.team.index_at(position)]
    return outbox.ask(place, [rank], Fetch([handle.number for handle in handles]), convert)


def inspect(value: Any, shard: Mapping[str, int] | None = None, **coordinates: int) -> Any:
    """Waits for `fetch_shard`."""
    return fetch_shard(value, shard, **coordinates).get()


def readable_place(handles: Sequence[Handle], operation: str) -> Place:
    """Whichever mesh and stream are active."""
    with handles[0].place.stream.activate():
        return place_for(handles, operation, on_any_mesh=True)
