"""Addresses of the tensor workers of a mesh, for the controller and for each other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from roost import _core
from roost.actor import Future
from roost.actor._messaging.future import CallFuture
from roost.actor._messaging.sending import call, cast
from roost.actor._runtime import Procs, process
from roost.actor._serialization.bodies import Body, Packed, pack, unpack

POOL_NAME = "tensors"
_NO_SENDER = 0  # Whoever waits for a message notices if it is lost with a proc.


class WorkerPool(NamedTuple):
    """The workers that one controller has on one whole mesh of procs."""

    procs: Procs
    mailbox: int

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(range(self.procs.size))

    def recipient(self, ranks: Sequence[int], endpoint: str) -> _core.Recipient:
        region = _region(("ranks",), (len(ranks),))
        to = self.procs.destination(ranks, self.mailbox)
        return _core.Recipient(to, _core.MessageKind.ENDPOINT, endpoint, region, 0)

    def cast(self, ranks: Sequence[int], endpoint: str, *args: Any) -> None:
        cast(process(), self.recipient(ranks, endpoint), POOL_NAME, pack_cast(*args), _NO_SENDER)

    def call(
        self,
        ranks: Sequence[int],
        endpoint: str,
        *args: Any,
        convert: Callable[[list[Body]], Any] = lambda bodies: unpack(bodies[0]),
    ) -> Future[Any]:
        here, body = process(), pack((args, {}, True, None))
        started = call(
            here, self.recipient(ranks, endpoint), POOL_NAME, body, _core.Gather.UNMERGED
        )
        return CallFuture(here, started, None, (POOL_NAME, endpoint), convert)


def pack_cast(*args: Any) -> Packed:
    return pack((args, {}, False, None))


class Peer(NamedTuple):
    pool: WorkerPool
    rank: int


class WorkerGroup(NamedTuple):
    """The part of a pool that is on one mesh, which may be a slice."""

    pool: WorkerPool
    ranks: tuple[int, ...]
    labels: tuple[str, ...]
    sizes: tuple[int, ...]

    @classmethod
    def over(cls, pool: WorkerPool, region: _core.Region) -> WorkerGroup:
        return cls(pool, tuple(region.ranks()), tuple(region.labels), tuple(region.sizes))

    @property
    def extent(self) -> _core.Region:
        return _region(self.labels, self.sizes)

    def peer(self, index: int) -> Peer:
        return Peer(self.pool, self.ranks[index])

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
        """Gives the workers that differ from the one at `index` only in these dimensions."""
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
