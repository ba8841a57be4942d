"""Names the tensor workers of a mesh, for the controller and for each other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from roost import _core
from roost.actor._future import CallFuture, Future
from roost.actor._pickling import Body, Packed, pack, unpack
from roost.actor._runtime import Procs, process
from roost.actor._sending import call, cast

NAME = "tensors"
_NOBODY = 0  # As a sender: what is lost with a proc is noticed by whoever waits for it.


class Crew(NamedTuple):
    """The workers that one controller has on one whole mesh of procs."""

    procs: Procs
    mailbox: int

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(range(len(self.procs.hosts) * self.procs.per_host))

    def addressed(self, ranks: Sequence[int], endpoint: str) -> _core.Addressed:
        region = _region(("ranks",), (len(ranks),))
        to = self.procs.destination(ranks, self.mailbox)
        return _core.Addressed(to, _core.LetterKind.MESSAGE, endpoint, region, 0)

    def tell(self, ranks: Sequence[int], endpoint: str, *args: Any) -> None:
        cast(process(), self.addressed(ranks, endpoint), NAME, message(*args), _NOBODY)

    def ask(
        self,
        ranks: Sequence[int],
        endpoint: str,
        *args: Any,
        convert: Callable[[list[Body]], Any] = lambda bodies: unpack(bodies[0]),
    ) -> Future[Any]:
        here, body = process(), pack((args, {}, True, None))
        started = call(here, self.addressed(ranks, endpoint), NAME, body, _core.Gather.UNMERGED)
        return CallFuture(here, started, None, (NAME, endpoint), convert)


def message(*args: Any) -> Packed:
    return pack((args, {}, False, None))


class Peer(NamedTuple):
    crew: Crew
    rank: int


class Team(NamedTuple):
    """The part of a crew that is on one mesh, which may be a slice."""

    crew: Crew
    ranks: tuple[int, ...]
    labels: tuple[str, ...]
    sizes: tuple[int, ...]

    @classmethod
    def over(cls, crew: Crew, region: _core.Region) -> Team:
        return cls(crew, tuple(region.ranks()), tuple(region.labels), tuple(region.sizes))

    @property
    def extent(self) -> _core.Region:
        return _region(self.labels, self.sizes)

    def peer(self, index: int) -> Peer:
        return Peer(self.crew, self.ranks[index])

    def axis(self, label: str) -> int:
        if label not in self.labels:
            raise KeyError(f"the mesh {self} has no dimension {label!r}")
        return self.labels.index(label)

    def position(self, index: int) -> dict[str, int]:
        coordinates = self.extent.coordinates(index)
        return dict(zip(self.labels, coordinates, strict=True))

    def index_at(self, position: dict[str, int]) -> int:
        index = 0
        for label, size in zip(self.labels, self.sizes, strict=True):
            index = index * size + position.get(label, 0)
        return index

    def along(self, labels: Sequence[str], index: int) -> list[Peer]:
        """Those that differ from the one at `index` only in these dimensions."""
        region = self.extent
        for label, coordinate in self.position(index).items():
            if label not in labels:
                region = region.select(label, coordinate)
        return [self.peer(each) for each in region.ranks()]

    def __str__(self) -> str:
        sizes = ", ".join(map("{}: {}".format, self.labels, self.sizes))
        return f"{{{sizes}}}"


@functools.lru_cache(256)
def _region(labels: tuple[str, ...], sizes: tuple[int, ...]) -> _core.Region:
    return _core.Region.whole(labels, sizes)
