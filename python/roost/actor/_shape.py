"""Extents, points, and what all kinds of mesh have in common."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roost._core import Region

if TYPE_CHECKING:
    from typing_extensions import Self


class Extent(Mapping[str, int]):
    """The size of each labelled dimension of a mesh."""

    def __init__(self, labels: Sequence[str], sizes: Sequence[int]) -> None:
        self._sizes = dict(zip(labels, sizes, strict=True))

    @classmethod
    def _of(cls, region: Region) -> Extent:
        return cls(region.labels, region.sizes)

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

    def __hash__(self) -> int:
        return hash(frozenset(self._sizes.items()))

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
        return Extent._of(self._region)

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
        return self._over(region)

    def flatten(self, name: str) -> Self:
        """One dimension in place of all."""
        return self._over(self._region.flatten(name))

    def split(self, **parts: int | Sequence[str]) -> Self:
        """Replaces dimensions by several: `split(gpus=("dp", "tp"), tp=2)` infers dp's size."""
        region, extent = self._region, self.extent
        sizes = {label: size for label, size in parts.items() if label not in extent}
        for label, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{label!r} is no dimension of {extent}, so it needs a size")
        # Through labels that no user has, so that a new dimension may take an old one's name.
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
        twin = self.__copy__()
        twin._region = region
        return twin

    def _own_state(self) -> dict[str, Any]:
        return vars(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self._own_state())
        return twin


def _infer(total: int, labels: Sequence[str], sizes: Mapping[str, Any]) -> list[int]:
    unknown = [label for label in labels if label not in sizes]
    if len(unknown) > 1:
        raise ValueError(f"cannot infer the sizes of both {unknown[0]!r} and {unknown[1]!r}")
    known = math.prod(sizes.get(label, 1) for label in labels)
    if total % known:
        raise ValueError(f"a dimension of size {total} is not evenly divided by {known}")
    return [sizes.get(label, total // known) for label in labels]
