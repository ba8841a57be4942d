"""Waits for the runtime, from plain threads and from asyncio."""

from __future__ import annotations

import asyncio
import math
import os
import selectors
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roost import _core
from roost.actor._runtime import Process, running

T = TypeVar("T")

# Python runs signal handlers only on the main thread, which a signal need not have woken.
_SIGNAL_CHECK_SECONDS = 0.25
# An actor that has waited this long sends a probe for a deadlock.
_PROBE_SECONDS = 1.0


class Pending(Generic[T]):
    """Something to wait for."""

    __slots__ = ("_here",)
    _here: Process

    def _poll(self) -> T | None:
        """Gives the result, or None if there is none yet."""
        raise NotImplementedError

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        raise NotImplementedError

    def _may_be_ready(self) -> bool:
        """Says whether to wake a task that waits for it. It must not take the result."""
        return True

    def _tag(self) -> int:
        """Gives the tag with which the doorbell rings for this, or 0 to look at every ring."""
        return 0

    def _note_wait(self, actor: int) -> None:
        """Tells the runtime whom the actor waits for, if that is another actor."""

    def _abandon(self) -> None:
        """Is called when a wait has ended without a result."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.doorbell = _core.Doorbell()
        # Runs whenever the thread is about to block, or wakes up.
        self.while_waiting: Callable[[], object] | None = None


this_thread = _ThreadState()
# A descriptor that a fork shares would let one process take the other's rings.
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "doorbell", _core.Doorbell()))


def _probe_for_deadlock(pending: Pending[Any]) -> None:
    if (current := running.get()) is not None and current[0]._exclusive_message is current[1]:
        pending._note_wait(current[0]._id)


def block(pending: Pending[T], timeout: float = math.inf) -> T | None:
    """Returns what `pending` gives once that is not None, or None at the timeout."""
    doorbell, while_waiting = this_thread.doorbell, this_thread.while_waiting
    wait = pending._here.core.wait
    now = time.monotonic()
    deadline, next_probe = now + timeout, now + _PROBE_SECONDS
    pending._subscribe(doorbell)
    while True:
        if while_waiting is not None:
            while_waiting()
        if (result := pending._poll()) is not None:
            return result
        if now > deadline:
            return None
        if now >= next_probe:
            next_probe = now + _PROBE_SECONDS
            _probe_for_deadlock(pending)
        wait(doorbell, min(deadline - now, _SIGNAL_CHECK_SECONDS), -1)
        now = time.monotonic()


class Waker:
    """Wakes the tasks of one event loop that wait for the runtime."""

    def __init__(self) -> None:
        self.doorbell = _core.Doorbell()
        self.doorbell.take_tags()
        self.sleepers: dict[int, dict[asyncio.Future[None], Pending[Any]]] = {}  # By tag.
        self.reads_sockets = False
        self.answers_come_quickly = False
        """Whether the last call that a task of this loop has awaited took next to no time."""
        self.spinning_doorbell = _core.Doorbell()

    def wake(self) -> None:
        for tag in (0, *self.doorbell.take_tags()):
            for sleeper, pending in self.sleepers.get(tag, {}).items():
                if not sleeper.done() and pending._may_be_ready():
                    sleeper.set_result(None)

    def on_readable(self) -> None:
        self.doorbell.listen()
        self.wake()


class _RuntimeSelector(selectors.EpollSelector):
    """Sleeps in the runtime, so that the loop's own thread reads the messages that it waits for."""

    def __init__(self, core: _core.Runtime, waker: Waker) -> None:
        super().__init__()
        self._core = core
        self._waker = waker

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or timeout > 0:
            self._core.wait(self._waker.doorbell, timeout or math.inf, self.fileno())
            self._waker.wake()
        elif self._waker.doorbell.take_ring():
            self._waker.wake()
        return super().select(0)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Waker] = weakref.WeakKeyDictionary()


def new_event_loop(core: _core.Runtime) -> asyncio.AbstractEventLoop:
    waker = Waker()
    waker.reads_sockets = True
    loop = asyncio.SelectorEventLoop(_RuntimeSelector(core, waker))
    _wakers[loop] = waker
    return loop


def waker_of(loop: asyncio.AbstractEventLoop) -> Waker:
    if (waker := _wakers.get(loop)) is None:
        waker = _wakers[loop] = Waker()
        waker.doorbell.listen()
        loop.add_reader(waker.doorbell.fileno(), waker.on_readable)
    return waker


async def suspend(pending: Pending[T], may_deadlock: bool = True) -> T:
    """Like `block`, but lets the running event loop go on."""
    loop = asyncio.get_running_loop()
    waker = waker_of(loop)
    core, tag = pending._here.core, pending._tag()
    pending._subscribe(waker.doorbell)
    while (result := pending._poll()) is None:
        sleeper = loop.create_future()
        waker.sleepers.setdefault(tag, {})[sleeper] = pending
        timer = None
        if may_deadlock and running.get() is not None:
            timer = loop.call_later(_PROBE_SECONDS, _probe_for_deadlock, pending)
        if not waker.reads_sockets:
            core.add_waiters_elsewhere(1)
        try:
            await sleeper
        finally:
            del waker.sleepers[tag][sleeper]
            if not waker.sleepers[tag]:
                del waker.sleepers[tag]
            if timer is not None:
                timer.cancel()
            if not waker.reads_sockets:
                core.add_waiters_elsewhere(-1)
    return result
