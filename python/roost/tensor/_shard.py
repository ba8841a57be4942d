"""One rank's part of a tensor, on the proc that has it, and its conversion to and from DTensor."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from roost import _core
from roost.tensor._blocks import Block, Piece, whole

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


class Layout(NamedTuple):
    """How a tensor is split over a mesh."""

    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    cuts: tuple[tuple[int, int], ...]
    """Pairs of a mesh dimension and the tensor dimension that it splits, outermost first."""

    def blocks(self) -> list[Block]:
        return list(_core.blocks_of(self.shape, self.mesh, self.cuts))

    def block_of(self, rank: int) -> Block:
        return _core.block_of(self.shape, self.mesh, self.cuts, rank)


@dataclass(frozen=True, eq=False)
class Shard:
    """What a `Sharded` is on one proc, when it is given to an endpoint or a remote function."""

    tensor: torch.Tensor
    """This proc's part. It may be empty."""
    _layout: Layout
    _rank: int

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return torch.Size(self._layout.shape)

    @property
    def start(self) -> tuple[int, ...]:
        """Where this part begins in the whole."""
        return tuple(self._layout.block_of(self._rank)[0])

    def to_dtensor(self, mesh: DeviceMesh) -> DTensor:
        """Makes a DTensor of it, without a copy.

        Args:
            mesh: A DeviceMesh with the sizes of the mesh of procs, and the same order of ranks.
        """
        from torch.distributed.tensor import DTensor, Replicate
        from torch.distributed.tensor import Shard as Along

        shape, sizes, cuts = self._layout
        if (tuple(mesh.shape), _rank_in(mesh)) != (sizes, self._rank):
            raise ValueError(
                f"this proc is rank {self._rank} of a mesh of sizes {sizes}, but rank "
                f"{_rank_in(mesh)} of a DeviceMesh of sizes {tuple(mesh.shape)}; make them alike"
            )
        if _in_order(cuts) != _in_order(sorted(cuts)):
            raise ValueError(
                "a DTensor is split over its mesh's dimensions in their order; reshard this with "
                "the labels in that order first"
            )
        split = dict(cuts)
        placements = [Along(split[n]) if n in split else Replicate() for n in range(len(sizes))]
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(self.tensor, mesh, placements, shape=self.shape, stride=strides)

    @staticmethod
    def from_dtensor(tensor: DTensor) -> Shard:
        """Takes this rank's part of a DTensor, without a copy and without its gradient."""
        mesh = tensor.device_mesh
        layout = Layout(tuple(tensor.shape), tuple(mesh.shape), _cuts_of(tensor))
        with torch.no_grad():
            local: Any = tensor.to_local()
        local = (local.wait() if hasattr(local, "wait") else local).detach()
        expected = tuple(layout.block_of(rank := _rank_in(mesh))[1])
        if local.numel() == 0 and 0 in expected:
            local = local.new_empty(expected)
        if local.shape != expected:
            raise ValueError(
                f"this rank's part of a DTensor of shape {layout.shape} placed {tensor.placements} "
                f"has the shape {tuple(local.shape)}, not {expected}; redistribute it first"
            )
        return Shard(local, layout, rank)


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def piece_of(value: Any) -> tuple[Piece, tuple[int, ...]]:
    """Gives the local part of a tensor, a DTensor or a Shard, and the shape of the whole."""
    if is_dtensor(value):
        value = Shard.from_dtensor(value)
    if isinstance(value, Shard):
        return Piece(
            value.tensor.detach(), value._layout.block_of(value._rank)
        ), value._layout.shape
    return Piece(value.detach(), whole(value.shape)), tuple(value.shape)


def _in_order(cuts: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sorts cuts for comparison, since those of different dimensions of the tensor commute."""
    return sorted(cuts, key=lambda cut: cut[1])


def _rank_in(mesh: DeviceMesh) -> int:
    if (position := mesh.get_coordinate()) is None:
        raise ValueError("this proc is not in the DeviceMesh")
    rank = 0
    for index, size in zip(position, mesh.shape, strict=True):
        rank = rank * size + index
    return rank


def _cuts_of(tensor: DTensor) -> tuple[tuple[int, int], ...]:
    placements: Sequence[Any] = tensor.placements
    sizes = tensor.device_mesh.shape
    orders: dict[int, list[int]] = {}
    for axis in reversed(range(len(placements))):
        if (placement := placements[axis]).is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise ValueError(f"a DTensor is placed {placement}; redistribute it first")
        # FSDP2 splits what tensor parallelism has split, and says by a factor how far that went.
        order = orders.setdefault(placement.dim % tensor.dim(), [])
        factor, outer = int(getattr(placement, "split_factor", 1)), 0
        while outer < len(order) and factor > 1 and factor % sizes[order[outer]] == 0:
            factor, outer = factor // sizes[order[outer]], outer + 1
        if factor != 1:
            raise ValueError(f"a DTensor placed {placement} has gaps; redistribute it first")
        order.insert(outer, axis)
    return tuple((axis, dim) for dim, order in sorted(orders.items()) for axis in order)
