"""Extents, points, what all kinds of mesh have in common, and meshes of values."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from roost._core import Region
from roost.actor._serialization.bodies import Body, unpack

if TYPE_CHECKING:
    from typing_extensions import Self


NO_DIMENSIONS = Region.whole([], [])
R = TypeVar("R")


class _ByLabel(Mapping[str, int]):
    """An immutable number for each labelled dimension."""

    _numbers: dict[str, int]

    def __getitem__(self, label: str) -> int:
        return self._numbers[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __hash__(self) -> int:
        return hash(frozenset(self._numbers.items()))


class Extent(_ByLabel):
    """The size of each labelled dimension of a mesh. It is a mapping from labels to sizes."""

    def __init__(self, labels: Sequence[str], sizes: Sequence[int]) -> None:
        self._numbers = dict(zip(labels, sizes, strict=True))

    @classmethod
    def _of(cls, region: Region) -> Extent:
        return cls(region.labels, region.sizes)

    @property
    def labels(self) -> list[str]:
        """The labels of the dimensions, outermost first."""
        return list(self._numbers)

    @property
    def sizes(self) -> list[int]:
        """The sizes of the dimensions, outermost first."""
        return list(self._numbers.values())

    @property
    def nelements(self) -> int:
        """The number of ranks."""
        return math.prod(self._numbers.values())

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"


class Point(_ByLabel):
    """One rank of an extent. It is a mapping from labels to the position along each dimension."""

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank = rank
        """Its number within the extent, in row-major order."""
        self.extent = extent
        """The extent that it lies in."""
        coordinates = Region.whole(extent.labels, extent.sizes).coordinates(rank)
        self._numbers = dict(zip(extent, coordinates, strict=True))

    def size(self, label: str) -> int:
        """Gives the size of the extent along one dimension."""
        return self.extent[label]

    def __repr__(self) -> str:
        parts = (f"{label!r}: {index}/{self.size(label)}" for label, index in self.items())
        return "{" + ", ".join(parts) + "}"


class Mesh:
    """Something with a value, a proc or an actor at each point of an extent."""

    _region: Region

    @property
    def extent(self) -> Extent:
        """The labels and sizes of its dimensions."""
        return Extent._of(self._region)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, by its label."""
        return dict(self.extent)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Gives the number of ranks along one dimension, several, or all."""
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
        return self._over(region)

    def flatten(self, name: str) -> Self:
        """Gives the same ranks with one dimension, called `name`, in place of all."""
        return self._over(self._region.flatten(name))

    def split(self, **parts: int | Sequence[str]) -> Self:
        """Replaces dimensions by several: `split(gpus=("dp", "tp"), tp=2)` infers dp's size."""
        region, extent = self._region, self.extent
        sizes = {label: size for label, size in parts.items() if label not in extent}
        for label, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{label!r} is no dimension of {extent}, so it needs a size")
        # Temporary labels come first, so that a new dimension may take an old one's name.
        for label in extent.keys() & parts.keys():
            region = region.split(label, [f"{label} (old)"], [extent[label]])
        unused = set(sizes)
        for label in filter(parts.__contains__, extent):
            names = parts[label]
            if isinstance(names, int | str) or not names:
                raise ValueError(f"{label!r} takes a tuple of new labels, not {names!r}")
            region = region.split(
                f"{label} (old)", list(names), _infer(extent[label], names, sizes)
            )
            unused -= set(names)
        if unused:
            raise ValueError(f"unused size constraints: {sorted(unused)}")
        return self._over(region)

    def rename(self, **labels: str) -> Self:
        """Gives dimensions new labels: `rename(old="new")`."""
        if unknown := sorted(labels.keys() - self.extent.keys()):
            raise ValueError(f"the mesh {self.extent} has no dimension {unknown[0]!r}")
        return self.split(**{old: (new,) for old, new in labels.items()})

    def _over(self, region: Region) -> Self:
        copied = self.__copy__()
        copied._region = region
        return copied

    def _own_state(self) -> dict[str, Any]:
        return vars(self).copy()

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(self._own_state())
        return copied


def _infer(total: int, labels: Sequence[str], sizes: Mapping[str, Any]) -> list[int]:
    unknown = [label for label in labels if label not in sizes]
    if len(unknown) > 1:
        raise ValueError(f"cannot infer the sizes of both {unknown[0]!r} and {unknown[1]!r}")
    known = math.prod(sizes.get(label, 1) for label in labels)
    if total % known:
        raise ValueError(f"a dimension of size {total} is not evenly divided by {known}")
    return [sizes.get(label, total // known) for label in labels]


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
        """Gives the value of one rank, counted in row-major order."""
        if not 0 <= rank < len(self):
            raise IndexError(f"rank {rank} is outside the mesh {self.extent}")
        return self._values[self._region.rank_at(rank)]

    def item(self, **coordinates: int) -> R:
        """Gives the value at one point. Every dimension must be given."""
        if coordinates.keys() != self.extent.keys():
            raise KeyError(f"expected the labels {self.extent.labels}, not {list(coordinates)}")
        return self.slice(**coordinates).get(0)

    def values(self) -> list[R]:
        """Gives all values in row-major order."""
        return [self._values[rank] for rank in self._region.ranks()]

    def items(self) -> Iterator[tuple[Point, R]]:
        """Gives each point with its value, in row-major order."""
        extent = self.extent
        return ((Point(rank, extent), self.get(rank)) for rank in range(len(self)))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self.extent, self.values())

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self.values()!r})"
