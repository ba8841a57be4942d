"""The results of a call on a mesh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from roost._core import Region
from roost.actor._shape import Extent, Mesh, Point

R = TypeVar("R")


class ValueMesh(Mesh, Generic[R]):
    """One value per rank. Iterating gives `(Point, value)` pairs in row-major order."""

    def __init__(self, extent: Extent, values: Sequence[R]) -> None:
        self._region = Region.whole(extent.labels, extent.sizes)
        self._values = values

    def get(self, rank: int) -> R:
        if not 0 <= rank < len(self):
            raise IndexError(f"rank {rank} is outside the mesh {self.extent}")
        return self._values[self._region.rank_at(rank)]

    def item(self, **coordinates: int) -> R:
        """The value at one point. Every dimension must be given."""
        if coordinates.keys() != self.extent.keys():
            raise KeyError(f"expected the labels {self.extent.labels}, not {list(coordinates)}")
        return self.slice(**coordinates).get(0)

    def values(self) -> Iterator[R]:
        return (self._values[rank] for rank in self._region.ranks())

    def items(self) -> Iterator[tuple[Point, R]]:
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self.values()))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {list(self.values())!r})"
