"""One tensor whose parts are spread over a mesh."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from roost.actor import Future, ProcMesh
from roost.actor._pickling import dumps, unpack
from roost.actor._tensors import DistributedArgument
from roost.tensor._blocks import Piece, whole
from roost.tensor._commands import Fetch, Upload
from roost.tensor._dispatch import locally, upload
from roost.tensor._errors import calling_site, checked
from roost.tensor._handles import Handle, new_handle, note_writes, place_for
from roost.tensor._moving import readable_place, refuse_gradients, transfer
from roost.tensor._outbox import Route, outbox
from roost.tensor._places import Place, active, place_of
from roost.tensor._shard import Layout
from roost.tensor._specs import Facts, spec_from
from roost.tensor._team import Team
from roost.tensor._tensor import Tensor, wrap
from roost.tensor._transfers import Resharding


class Sharded:
    """`shard` and `from_local` make these. Parts may differ in size, as those of torch.chunk do."""

    def __init__(self, handle: Handle, layout: Layout) -> None:
        self._handle = handle  # Its spec is that of rank 0's part.
        self._layout = layout

    @staticmethod
    def from_local(tensor: torch.Tensor, /, **dims: int) -> Sharded:
        """Takes each rank's tensor as its part, without a copy.

        Along the mesh's other dimensions the ranks must have the same values.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError("from_local takes a distributed tensor; `shard` splits a local one")
        refuse_gradients([tensor], "from_local")
        layout = _layout_for(tensor.shape, tensor._handle.place.team, dims)
        shape = list(tensor.shape)
        for axis, dim in layout.cuts:
            shape[dim] *= layout.mesh[axis]
        return Sharded(tensor._handle, layout._replace(shape=tuple(shape)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._handle.spec.facts.dtype

    @property
    def mesh(self) -> ProcMesh:
        return self._handle.place.mesh

    @property
    def dims(self) -> dict[str, int]:
        """Which dimension of the tensor each of the mesh's splits."""
        return {self._handle.place.team.labels[axis]: dim for axis, dim in self._layout.cuts}

    @property
    def local(self) -> Tensor:
        """Each rank's part, without a copy."""
        last = self._layout.block_of(len(self._handle.place.team.ranks) - 1)
        if tuple(last[1]) != self._handle.spec.facts.shape:
            raise ValueError(
                f"the parts of {self} differ in size, and a distributed tensor has one shape. Give "
                "it to a `remote` function or an endpoint, which gets each rank's own; or gather it"
            )
        return wrap(self._handle)

    def reshard(
        self, mesh: ProcMesh | None = None, /, *, out: Sharded | None = None, **dims: int
    ) -> Sharded:
        """A copy that is split in another way, on this mesh or another. Or it fills `out`."""
        source = place_for([self._handle], "reshard", on_any_mesh=True)
        if out is None:
            place = place_of(mesh, active.stream) if mesh is not None else source
            result = self._like(place, _layout_for(self.shape, place.team, dims))
        else:
            self._check_target(result := out, mesh is None and not dims)
        plan = Resharding(source.team, self._layout, result._handle.place.team, result._layout)
        transfer(plan, self._handle, result._handle, is_in_place=out is not None)
        return result

    def gather(self, mesh: ProcMesh | None = None) -> Tensor:
        """The whole, on each rank of this mesh or another."""
        return self.reshard(mesh).local

    def fetch(self) -> Future[torch.Tensor]:
        """The whole, in this process."""
        place = readable_place([self._handle], "fetch")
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

        ranks = [place.team.ranks[index] for index in indices]
        return outbox.ask(place, ranks, Fetch([self._handle.number]), convert)

    def _like(self, place: Place, layout: Layout) -> Sharded:
        return new_sharded(place, layout, self.dtype, self._handle.spec.facts.device)

    def _check_target(self, out: Sharded, is_alone: bool) -> None:
        if not (isinstance(out, Sharded) and is_alone):
            raise TypeError("out is a Sharded, and takes the place of the mesh and the dimensions")
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError(f"{self} does not fit into {out}")
        if out._handle.memory is self._handle.memory:
            raise ValueError("out shares its memory with the source")
        place_for([out._handle], "reshard", on_any_mesh=True)
        note_writes([out._handle], "reshard")

    def __reduce__(self) -> Any:
        return DistributedArgument.reduce(self)

    def __repr__(self) -> str:
        return (
            f"Sharded(shape={self._layout.shape}, dtype={self.dtype}, "
            f"mesh={self._handle.place.team}, dims={self.dims})"
        )


def new_sharded(place: Place, layout: Layout, dtype: torch.dtype, device: torch.device) -> Sharded:
    facts = Facts.dense(layout.block_of(0)[1], dtype, device)
    return Sharded(new_handle(place, spec_from(facts)), layout)


def shard(tensor: torch.Tensor, mesh: ProcMesh | None = None, /, **dims: int) -> Sharded:
    """Splits a tensor: `shard(weight, procs, tp=1)` gives each rank along `tp` some columns.

    A local tensor is sent from here. A distributed one must have the same values on all its ranks.
    """
    if isinstance(tensor, Tensor):
        return Sharded.from_local(tensor).reshard(mesh, out=None, **dims)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a tensor, not a {type(tensor).__name__}")
    place = place_for([], "shard") if mesh is None else place_of(mesh, active.stream)
    team, site, facts = place.team, calling_site(), Facts.of(tensor)
    result = new_sharded(place, _layout_for(facts.shape, team, dims), facts.dtype, facts.device)
    holders: dict[str, tuple[Any, list[int]]] = {}
    for rank, block in zip(team.ranks, result._layout.blocks(), strict=True):
        holders.setdefault(repr(block), (block, []))[1].append(rank)
    for block, ranks in holders.values():
        with locally():
            packed = dumps(Piece(tensor.detach(), whole(facts.shape)).view(block).contiguous())
        route = Route(Team(team.crew, tuple(ranks), (), ()), place.stream_id)
        outbox.add(route, Upload(site, result._handle.number, packed, facts.device))
        outbox.pace(len(packed))
    return result


def replicate(tensor: torch.Tensor, mesh: ProcMesh | None = None) -> Tensor:
    """A copy of a local tensor on each rank, by default of the active mesh."""
    if isinstance(tensor, Tensor) or not isinstance(tensor, torch.Tensor):
        raise TypeError("replicate takes a local tensor; a distributed one has `to_mesh`")
    return upload(
        tensor, place_for([], "replicate") if mesh is None else place_of(mesh, active.stream)
    )


def _layout_for(shape: Any, team: Team, dims: Mapping[str, int]) -> Layout:
    cuts = []
    for label, dim in dims.items():
        if not -len(shape) <= operator.index(dim) < len(shape):
            raise IndexError(f"{label}={dim} is no dimension of a tensor of shape {tuple(shape)}")
        cuts.append((team.axis(label), dim % len(shape)))
    return Layout(tuple(shape), team.sizes, tuple(cuts))
