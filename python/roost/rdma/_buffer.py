"""RDMABuffer and RDMAAction."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple, NoReturn

from roost import _core
from roost.actor import Future, context
from roost.actor._future import in_background
from roost.actor._runtime import process
from roost.rdma._memory import Memory, fix_in_place, memory_of
from roost.rdma._station import Backend, expose, station_towards

_USUAL_TIMEOUT = 60


class RDMABuffer:
    """Names a 1-D contiguous tensor or memoryview, which stays alive until `drop`.

    It can be sent to any actor. Nothing is copied until a transfer, and none runs the owner's code.
    """

    def __init__(self, data: Any) -> None:
        memory = memory_of(data)
        if memory.size == 0:
            raise ValueError("a buffer cannot be empty")
        fix_in_place(memory)
        memory.settle()
        self._owner = context().actor_instance.actor_id
        self._host = process().core.host
        self._handle = expose(memory)

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._owner

    @property
    def backend(self) -> Backend:
        """What its owner offers to other hosts."""
        return "ibverbs" if self._handle.is_registered else "tcp"

    def size(self) -> int:
        """In bytes."""
        return self._handle.size

    def read_into(
        self, dst: Any, *, timeout: float = _USUAL_TIMEOUT, offset: int | None = None
    ) -> Future[None]:
        """Copies all of the buffer to the start of `dst`, or from `offset` as much as fills it."""
        return RDMAAction().read_remote(dst, self, offset=offset).submit(timeout=timeout)

    def write_from(
        self, src: Any, *, timeout: float = _USUAL_TIMEOUT, offset: int = 0
    ) -> Future[None]:
        """Copies all of `src` into the buffer."""
        return RDMAAction().write_remote(self, src, offset=offset).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        """Lets the memory go, for all who hold the buffer."""
        station = station_towards(self._host)
        return in_background(lambda: station.drop(self._handle, _USUAL_TIMEOUT))

    def __repr__(self) -> str:
        return f"RDMABuffer({self.size()} bytes of {self._owner})"


class _Step(NamedTuple):
    writes: bool
    buffer: RDMABuffer
    data: Any
    offset: int | None

    def locate(self) -> tuple[Memory, int]:
        """The local memory, and how much of it takes part. A tensor can move between submits."""
        if not isinstance(self.buffer, RDMABuffer):
            raise TypeError(f"an RDMABuffer belongs here, not a {type(self.buffer).__name__}")
        local, whole = memory_of(self.data), self.buffer.size()
        if not (self.buffer._handle.writable if self.writes else local.writable):
            raise ValueError(f"the {'buffer' if self.writes else 'destination'} is read-only")
        if self.offset is None:
            if local.size < whole:
                raise ValueError(f"the destination has {local.size} bytes, and the buffer {whole}")
            return local, whole
        if not 0 <= operator.index(self.offset) <= whole - local.size:
            raise ValueError(
                f"{local.size} bytes from byte {self.offset} on do not fit into the buffer, which "
                f"has {whole}"
            )
        return local, local.size


class RDMAAction:
    """Transfers that run at the same time. It can be submitted again and again."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []

    def read_remote(self, dst: Any, src: RDMABuffer, *, offset: int | None = None) -> RDMAAction:
        return self._add(_Step(False, src, dst, offset))

    def write_remote(self, dst: RDMABuffer, src: Any, *, offset: int = 0) -> RDMAAction:
        return self._add(_Step(True, dst, src, offset or 0))

    def fetch_add(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Roost has no atomic operations on buffers")

    compare_and_swap = fetch_add

    def submit(self, *, timeout: float = _USUAL_TIMEOUT) -> Future[None]:
        """Once the future has its result or its error, the local memory is touched no more."""
        if not 0 <= timeout < math.inf:
            raise ValueError(f"the timeout must be a finite number of seconds, not {timeout}")
        held = []
        batches = defaultdict(list)
        for step in self._steps:
            local, size = step.locate()
            held.append(local)
            span, offset = (local.gpu, local.address, size), int(step.offset or 0)
            transfer = (step.writes, step.buffer._handle, span, offset)
            batches[step.buffer._host, local.gpu].append(transfer)
        for local in {each.gpu: each for each in held}.values():
            local.settle()
        by_station: dict[_core.Station, list[Any]] = defaultdict(list)
        for route, transfers in batches.items():
            by_station[station_towards(*route)] += transfers

        def run() -> None:
            try:
                for station, transfers in by_station.items():
                    station.run(transfers, timeout)
            finally:
                held.clear()

        return in_background(run)

    def _add(self, step: _Step) -> RDMAAction:
        step.locate()
        self._steps.append(step)
        return self
