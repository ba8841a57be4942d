"""Buffers, and batches of transfers to and from them."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from roost._common import plugins
from roost._common.timeouts import check_seconds
from roost.actor import Future, context
from roost.actor._messaging.future import in_background
from roost.actor._runtime import process
from roost.rdma._engines import Backend, by_engine, engine_for_host, expose
from roost.rdma._memory import Memory, forbid_resizing, memory_of

_DEFAULT_TIMEOUT = 60


class RDMABuffer:
    """Names a 1-D contiguous tensor or memoryview, which stays alive until `drop`.

    It can be sent to any actor. Nothing is copied until a transfer, and none runs the owner's code.
    """

    def __init__(self, data: Any) -> None:
        memory = memory_of(data)
        if memory.size == 0:
            raise ValueError("a buffer cannot be empty")
        forbid_resizing(memory)
        memory.synchronize()
        self._owner = context().actor_instance.actor_id
        self._host = process().core.host
        self._handle = expose(memory)

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._owner

    @property
    def backend(self) -> Backend:
        """What its owner offers to other hosts: "ibverbs" or "tcp"."""
        return "ibverbs" if self._handle.is_registered else "tcp"

    def size(self) -> int:
        """Gives its size in bytes."""
        return self._handle.size

    def read_into(
        self, dst: Any, *, timeout: float = _DEFAULT_TIMEOUT, offset: int | None = None
    ) -> Future[None]:
        """Copies from the buffer into local memory.

        Args:
            dst: A 1-D contiguous tensor or memoryview.
            timeout: The seconds after which the transfer fails.
            offset: Reads from this byte on, as much as fills `dst`. Without it, all of the buffer
                is copied to the start of `dst`.
        """
        return RDMAAction().read_remote(dst, self, offset=offset).submit(timeout=timeout)

    def write_from(
        self, src: Any, *, timeout: float = _DEFAULT_TIMEOUT, offset: int = 0
    ) -> Future[None]:
        """Copies local memory into the buffer.

        Args:
            src: A 1-D contiguous tensor or memoryview, all of which is copied.
            timeout: The seconds after which the transfer fails.
            offset: The byte of the buffer at which to begin.
        """
        return RDMAAction().write_remote(self, src, offset=offset).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        """Lets the memory go, for all who hold the buffer."""
        engine = engine_for_host(self._host)
        return in_background(lambda: engine.drop(self._handle, _DEFAULT_TIMEOUT))

    def __repr__(self) -> str:
        return f"RDMABuffer({self.size()} bytes of {self._owner})"


class _Transfer(NamedTuple):
    writes: bool
    buffer: RDMABuffer
    data: Any
    offset: int | None

    def locate(self) -> tuple[Memory, int]:
        """Gives the local memory, and how much takes part. A tensor can move between submits."""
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
    """A batch of transfers that run at the same time. It can be submitted again and again."""

    def __init__(self) -> None:
        self._transfers: list[_Transfer] = []

    def read_remote(self, dst: Any, src: RDMABuffer, *, offset: int | None = None) -> RDMAAction:
        """Adds a transfer like `src.read_into(dst)`, and returns this action."""
        return self._add(_Transfer(False, src, dst, offset))

    def write_remote(self, dst: RDMABuffer, src: Any, *, offset: int = 0) -> RDMAAction:
        """Adds a transfer like `dst.write_from(src)`, and returns this action."""
        return self._add(_Transfer(True, dst, src, offset or 0))

    fetch_add = plugins.Method("monarch")
    """Raises NotImplementedError, since Roost has no atomic operations on buffers."""
    compare_and_swap = plugins.Method("monarch")
    """Raises NotImplementedError, since Roost has no atomic operations on buffers."""

    def submit(self, *, timeout: float = _DEFAULT_TIMEOUT) -> Future[None]:
        """Starts all the transfers.

        Once the future has its result or its error, the local memory is touched no more.
        """
        check_seconds(timeout)
        held = []  # These keep the local memory alive.
        for each in self._transfers:
            local, size = each.locate()
            fields = each.writes, each.buffer._handle, local.span(size), int(each.offset or 0)
            held.append((each.buffer._host, local, fields))
        batches = by_engine(held)

        def run() -> None:
            try:
                for engine, transfers in batches.items():
                    engine.run(transfers, timeout)
            finally:
                held.clear()

        return in_background(run)

    def _add(self, transfer: _Transfer) -> RDMAAction:
        transfer.locate()
        self._transfers.append(transfer)
        return self
