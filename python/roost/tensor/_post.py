"""Where a worker's threads meet, and where parcels from other workers wait for their turn."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from roost import _core
from roost.actor import Future
from roost.actor._future import Promise
from roost.actor._runtime import process
from roost.actor._waiting import Pending, block

Slot = tuple[int, Hashable]
"""The number of the command that it belongs to, and what it is for."""


def lost() -> _core.RoostError:
    return _core.RoostError("a tensor was lost when a proc or an actor ended; make it again")


class Post:
    """Any thread. Each slot is filled once and taken once, in either order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[Slot, Promise[Any]] = {}
        self._first: int | None = None

    def put(self, slot: Slot, value: Any) -> bool:
        """False if nobody will take it."""
        if (promise := self._meet(slot)) is not None:
            promise._resolve(lambda: value)
        return promise is not None

    def take(self, slot: Slot) -> Future[Any]:
        return self._meet(slot) or _broken(Promise(process()))

    def abandon(self, slot: Slot) -> None:
        """One that has been taken will not be filled."""
        with self._lock:
            self._slots.pop(slot, None)

    def withdraw(self, slot: Slot) -> bool:
        """One that has been filled gives an error instead. False if it has been taken."""
        with self._lock:
            if is_there := slot in self._slots:
                self._slots[slot] = _broken(Promise(process()))
            return is_there

    def begin_at(self, number: int) -> list[Any]:
        """Earlier commands went to this proc's predecessor. Returns what was put for them."""
        with self._lock:
            self._first = number
            missed = [self._slots.pop(slot) for slot in list(self._slots) if slot[0] < number]
        for promise in missed:
            if promise._outcome is None:
                _broken(promise)
        return [each._outcome[0] for each in missed if each._outcome and each._outcome[0]]

    @property
    def first(self) -> int | None:
        return self._first

    def _meet(self, slot: Slot) -> Promise[Any] | None:
        with self._lock:
            if self._first is not None and slot[0] < self._first:
                return None
            if (promise := self._slots.pop(slot, None)) is None:
                promise = self._slots[slot] = Promise(process())
            return promise


def _broken(promise: Promise[Any]) -> Promise[Any]:
    def fail() -> None:
        raise lost()

    return promise._resolve(fail)


_posts: dict[int, Post] = {}


def post_of(mailbox: int) -> Post:
    """That of this process's worker in a crew. An actor may need it before the worker is there."""
    return _posts.setdefault(mailbox, Post())


class _Either(Pending[bool]):
    def __init__(self, *futures: Future[Any]) -> None:
        self._here = process()
        self._futures = futures

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        for future in self._futures:
            future._subscribe(doorbell)

    def _poll(self) -> bool | None:
        return any(future._poll() is not None for future in self._futures) or None


def any_comes(futures: Iterable[Future[Any]], timeout: float = math.inf) -> bool:
    return block(_Either(*futures), timeout) is not None
