"""Waits for the runtime, from plain threads and from asyncio."""

from __future__ import annotations

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from roost._core import Doorbell

T = TypeVar("T")

Subscribe = Callable[[Doorbell], None]

# Python runs signal handlers only on the main thread, which a signal need not have woken.
_SIGNAL_CHECK_SECONDS = 0.25


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.doorbell = Doorbell()
        self.meanwhile: Callable[[], None] | None = None


_thread = _ThreadState()
# A descriptor that a fork shares would let one process take the other's rings.
os.register_at_fork(after_in_child=lambda: setattr(_thread, "doorbell", Doorbell()))


def while_blocked(action: Callable[[], None]) -> None:
    """Has this thread run `action` whenever it is about to block, or wakes up."""
    _thread.meanwhile = action


def run_meanwhile() -> None:
    if _thread.meanwhile is not None:
        _thread.meanwhile()


def block(poll: Callable[[], T | None], subscribe: Subscribe, timeout: float) -> T | None:
    """Returns what `poll` gives once that is not None, or None at the timeout."""
    deadline = time.monotonic() + timeout
    on_main = threading.current_thread() is threading.main_thread()
    subscribe(_thread.doorbell)
    while True:
        run_meanwhile()
        if (result := poll()) is not None:
            return result
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        _thread.doorbell.wait(min(left, _SIGNAL_CHECK_SECONDS) if on_main else left)


class _LoopWaker:
    """Wakes the tasks of one event loop that wait for the runtime."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = Doorbell()
        self.sleepers: set[asyncio.Future[None]] = set()
        loop.add_reader(self.doorbell.fileno(), self._wake)

    def _wake(self) -> None:
        self.doorbell.wait(0)
        for sleeper in self.sleepers:
            if not sleeper.done():
                sleeper.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker] = (
    weakref.WeakKeyDictionary()
)


async def suspend(poll: Callable[[], T | None], subscribe: Subscribe) -> T:
    """Like `block`, but lets the running event loop go on."""
    loop = asyncio.get_running_loop()
    if loop not in _wakers:
        _wakers[loop] = _LoopWaker(loop)
    waker = _wakers[loop]
    subscribe(waker.doorbell)
    while (result := poll()) is None:
        sleeper = loop.create_future()
        waker.sleepers.add(sleeper)
        try:
            await sleeper
        finally:
            waker.sleepers.discard(sleeper)
    return result
