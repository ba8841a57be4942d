"""Extents, points, and what all kinds of mesh have in common."""

from __future__ import annotations

import builtins
import copy
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from roost._core import Region

if TYPE_CHECKING:
    from typing_extensions import Self


class Extent(Mapping[str, int]):
    """The size of each labelled dimension of a mesh."""

    def __init__(self, labels: Sequence[str], sizes: Sequence[int]) -> None:
        self._sizes = dict(zip(labels, sizes, strict=True))

    @property
    def labels(self) -> list[str]:
        return list(self._sizes)

    @property
    def sizes(self) -> list[int]:
        return list(self._sizes.values())

    @property
    def nelements(self) -> int:
        return math.prod(self._sizes.values())

    def __getitem__(self, label: str) -> int:
        return self._sizes[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"


class Point(Mapping[str, int]):
    """One rank of an extent, as its position along each dimension."""

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank = rank
        self.extent = extent
        coordinates = Region.whole(extent.labels, extent.sizes).coordinates(rank)
        self._coordinates = dict(zip(extent, coordinates, strict=True))

    def size(self, label: str) -> int:
        return self.extent[label]

    def __getitem__(self, label: str) -> int:
        return self._coordinates[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._coordinates)

    def __len__(self) -> int:
        return len(self._coordinates)

    def __hash__(self) -> int:
        return hash(frozenset(self._coordinates.items()))

    def __repr__(self) -> str:
        parts = (f"{label!r}: {index}/{self.size(label)}" for label, index in self.items())
        return "{" + ", ".join(parts) + "}"


class Mesh:
    """Something with a value, a proc or an actor at each point of an extent."""

    _region: Region

    @property
    def extent(self) -> Extent:
        return Extent(self._region.labels, self._region.sizes)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The number of ranks along one dimension, several, or all."""
        if dim is None:
            return len(self)
        extent = self.extent
        return math.prod(extent[label] for label in ([dim] if isinstance(dim, str) else dim))

    def __len__(self) -> int:
        return len(self._region)

    def slice(self, **dims: int | builtins.slice) -> Self:
        """Selects part of the mesh. An int drops its dimension and a `slice` keeps it."""
        region, extent = self._region, self.extent
        for label, selection in dims.items():
            if label not in extent:
                raise TypeError(f"the mesh {extent} has no dimension {label!r}")
            if isinstance(selection, builtins.slice):
                start, stop, step = selection.indices(extent[label])
                if step < 0:
                    raise ValueError(f"{label!r} cannot be sliced backwards")
                region = region.narrow(label, start, stop, min(step, extent[label]))
            elif 0 <= operator.index(selection) < extent[label]:
                region = region.select(label, operator.index(selection))
            else:
                raise IndexError(f"{label}={selection} is outside the mesh {extent}")
        sliced = copy.copy(self)
        sliced._region = region
        return sliced
