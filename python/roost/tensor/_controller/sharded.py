"""One tensor whose parts are spread over a mesh."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from roost.actor import Future, ProcMesh
from roost.actor._serialization.bodies import dumps, unpack
from roost.tensor._blocks import Piece, whole
from roost.tensor._controller.communication import (
    issue_transfer,
    readable_location,
    refuse_gradients,
)
from roost.tensor._controller.outbox import Route, outbox
from roost.tensor._controller.streams import (
    Handle,
    Location,
    active,
    location_for,
    location_of,
    new_handle,
    note_writes,
)
from roost.tensor._controller.tensor import Tensor, locally, reduce_distributed, upload, wrap
from roost.tensor._errors import checked, find_call_site
from roost.tensor._groups import WorkerGroup
from roost.tensor._shard import Layout
from roost.tensor._specs import TensorMeta, spec_from
from roost.tensor._workers.commands import Fetch, Upload
from roost.tensor._workers.transfers import Resharding


class Sharded:
    """One tensor whose parts are spread over a mesh. `shard` and `from_local` make these.

    The parts may differ in size, as those of `torch.chunk` do.
    """

    def __init__(self, handle: Handle, layout: Layout) -> None:
        self._handle = handle  # Its spec is that of rank 0's part.
        self._layout = layout

    @staticmethod
    def from_local(tensor: torch.Tensor, /, **dims: int) -> Sharded:
        """Takes each rank's tensor as its part, without a copy.

        Args:
            tensor: A distributed tensor. Along the mesh's other dimensions its ranks must be equal.
            **dims: For some labels of the mesh, the dimension of the tensor that each splits.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError("from_local takes a distributed tensor; `shard` splits a local one")
        refuse_gradients([tensor], "from_local")
        layout = _layout_for(tensor.shape, tensor._handle.location.group, dims)
        shape = list(tensor.shape)
        for axis, dim in layout.cuts:
            shape[dim] *= layout.mesh[axis]
        return Sharded(tensor._handle, layout._replace(shape=tuple(shape)))

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return torch.Size(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The type of its elements."""
        return self._handle.spec.meta.dtype

    @property
    def mesh(self) -> ProcMesh:
        """The procs that hold its parts."""
        return self._handle.location.mesh

    @property
    def dims(self) -> dict[str, int]:
        """Which dimension of the tensor each of the mesh's splits."""
        return {self._handle.location.group.labels[axis]: dim for axis, dim in self._layout.cuts}

    @property
    def local(self) -> Tensor:
        """Each rank's part, without a copy."""
        last = self._layout.block_of(len(self._handle.location.group.ranks) - 1)
        if tuple(last[1]) != self._handle.spec.meta.shape:
            raise ValueError(
                f"the parts of {self} differ in size, and a distributed tensor has one shape. Give "
                "it to a `remote` function or an endpoint, which gets each rank's own; or gather it"
            )
        return wrap(self._handle)

    def reshard(
        self, mesh: ProcMesh | None = None, /, *, out: Sharded | None = None, **dims: int
    ) -> Sharded:
        """Gives a copy that is split in another way.

        Args:
            mesh: Where the copy goes, by default the same mesh.
            out: A Sharded to fill, which takes the place of `mesh` and `dims`.
            **dims: For some labels of that mesh, the dimension of the tensor that each splits.
        """
        source = location_for([self._handle], "reshard", on_any_mesh=True)
        if out is None:
            location = location_of(mesh, active.stream) if mesh is not None else source
            result = self._like(location, _layout_for(self.shape, location.group, dims))
        else:
            self._check_target(result := out, mesh is None and not dims)
        plan = Resharding(source.group, self._layout, result._handle.location.group, result._layout)
        issue_transfer(plan, self._handle, result._handle, is_in_place=out is not None)
        return result

    def gather(self, mesh: ProcMesh | None = None) -> Tensor:
        """Gives the whole tensor to each rank of this mesh or another."""
        return self.reshard(mesh).local

    def fetch(self) -> Future[torch.Tensor]:
        """Gives a future for the whole tensor, in this process."""
        location = readable_location([self._handle], "fetch")
        blocks = self._layout.blocks()
        holders = {repr(block): n for n, block in reversed(list(enumerate(blocks)))}
        indices = sorted(holders.values())
        shape, dtype = self.shape, self.dtype

        def convert(bodies: list[Any]) -> torch.Tensor:
            with locally():
                result = Piece(torch.empty(shape, dtype=dtype, device="cpu"), whole(shape))
                for index, body in zip(indices, bodies, strict=True):
                    result.view(blocks[index]).copy_(checked(unpack(body))[0])
            return result.tensor

        ranks = [location.group.ranks[index] for index in indices]
        return outbox.call(location, ranks, Fetch([self._handle.number]), convert)

    def _like(self, location: Location, layout: Layout) -> Sharded:
        return new_sharded(location, layout, self.dtype, self._handle.spec.meta.device)

    def _check_target(self, out: Sharded, is_alone: bool) -> None:
        if not (isinstance(out, Sharded) and is_alone):
            raise TypeError("out is a Sharded, and takes the place of the mesh and the dimensions")
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError(f"{self} does not fit into {out}")
        if out._handle.storage is self._handle.storage:
            raise ValueError("out shares its memory with the source")
        location_for([out._handle], "reshard", on_any_mesh=True)
        note_writes([out._handle], "reshard")

    def __reduce__(self) -> Any:
        return reduce_distributed(self)

    def __repr__(self) -> str:
        return (
            f"Sharded(shape={self._layout.shape}, dtype={self.dtype}, "
            f"mesh={self._handle.location.group}, dims={self.dims})"
        )


def new_sharded(
    location: Location, layout: Layout, dtype: torch.dtype, device: torch.device
) -> Sharded:
    meta = TensorMeta.dense(layout.block_of(0)[1], dtype, device)
    return Sharded(new_handle(location, spec_from(meta)), layout)


def shard(tensor: torch.Tensor, mesh: ProcMesh | None = None, /, **dims: int) -> Sharded:
    """Splits a tensor: `shard(weight, procs, tp=1)` gives each rank along `tp` some columns.

    A local tensor is sent from here. A distributed one must have the same values on all its ranks.
    """
    if isinstance(tensor, Tensor):
        return Sharded.from_local(tensor).reshard(mesh, out=None, **dims)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a tensor, not a {type(tensor).__name__}")
    location = location_for([], "shard") if mesh is None else location_of(mesh, active.stream)
    group, call_site, meta = location.group, find_call_site(), TensorMeta.of(tensor)
    result = new_sharded(location, _layout_for(meta.shape, group, dims), meta.dtype, meta.device)
    holders: dict[str, tuple[Any, list[int]]] = {}
    for rank, block in zip(group.ranks, result._layout.blocks(), strict=True):
        holders.setdefault(repr(block), (block, []))[1].append(rank)
    for block, ranks in holders.values():
        with locally():
            packed = dumps(Piece(tensor.detach(), whole(meta.shape)).view(block).contiguous())
        route = Route(WorkerGroup(group.pool, tuple(ranks), (), ()), location.stream_id)
        outbox.add(route, Upload(call_site, result._handle.number, packed, meta.device))
        outbox.throttle(len(packed))
    return result


def replicate(tensor: torch.Tensor, mesh: ProcMesh | None = None) -> Tensor:
    """Copies a local tensor to each rank of a mesh, by default the active one."""
    if isinstance(tensor, Tensor) or not isinstance(tensor, torch.Tensor):
        raise TypeError("replicate takes a local tensor; a distributed one has `to_mesh`")
    return upload(
        tensor, location_for([], "replicate") if mesh is None else location_of(mesh, active.stream)
    )


def _layout_for(shape: Any, group: WorkerGroup, dims: Mapping[str, int]) -> Layout:
    cuts = []
    for label, dim in dims.items():
        if not -len(shape) <= operator.index(dim) < len(shape):
            raise IndexError(f"{label}={dim} is no dimension of a tensor of shape {tuple(shape)}")
        cuts.append((group.axis(label), dim % len(shape)))
    return Layout(tuple(shape), group.sizes, tuple(cuts))
