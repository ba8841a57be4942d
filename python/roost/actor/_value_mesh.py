"""The results of a call on a mesh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from roost._core import Region
from roost.actor._pickling import Body, unpack
from roost.actor._shape import Extent, Mesh, Point

R = TypeVar("R")


class _Unpacked:
    """Unpacks each body when it is first asked for."""

    def __init__(self, bodies: list[Body]) -> None:
        self._bodies = dict(enumerate(bodies))
        self._values: dict[int, Any] = {}

    def __getitem__(self, rank: int) -> Any:
        if (body := self._bodies.get(rank)) is not None:
            self._values.setdefault(rank, unpack(body))
            self._bodies.pop(rank, None)
        return self._values[rank]


class ValueMesh(Mesh, Generic[R]):
    """One value per rank. Iterating gives `(Point, value)` pairs in row-major order."""

    def __init__(self, extent: Extent, values: Sequence[R]) -> None:
        if len(values) != extent.nelements:
            raise ValueError(f"{len(values)} values do not fill the mesh {extent}")
        self._region = Region.whole(extent.labels, extent.sizes)
        self._values: Sequence[R] | _Unpacked = values

    @staticmethod
    def _of_bodies(called: Region, bodies: list[Body]) -> ValueMesh[Any]:
        mesh: ValueMesh[Any] = object.__new__(ValueMesh)
        mesh._region, mesh._values = called.extent(), _Unpacked(bodies)
        return mesh

    def get(self, rank: int) -> R:
        if not 0 <= rank < len(self):
            raise IndexError(f"rank {rank} is outside the mesh {self.extent}")
        return self._values[self._region.rank_at(rank)]

    def item(self, **coordinates: int) -> R:
        """The value at one point. Every dimension must be given."""
        if coordinates.keys() != self.extent.keys():
            raise KeyError(f"expected the labels {self.extent.labels}, not {list(coordinates)}")
        return self.slice(**coordinates).get(0)

    def values(self) -> list[R]:
        return [self._values[rank] for rank in self._region.ranks()]

    def items(self) -> Iterator[tuple[Point, R]]:
        extent = self.extent
        return ((Point(rank, extent), self.get(rank)) for rank in range(len(self)))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self.extent, self.values())

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self.values()!r})"
