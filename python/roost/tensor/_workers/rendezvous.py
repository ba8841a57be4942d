"""Where a worker's threads meet, and where payloads from other workers wait to be taken."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from roost import _core
from roost.actor import Future
from roost.actor._messaging.future import Promise
from roost.actor._runtime import process
from roost.actor._waiting import Pending, block

Slot = tuple[int, Hashable]
"""The number of the command that a value belongs to, and what the value is for."""


def lost_error() -> _core.RoostError:
    return _core.RoostError("a tensor was lost when a proc or an actor ended; make it again")


class Rendezvous:
    """Slots that are each filled once and taken once, in either order and from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[Slot, Promise[Any]] = {}
        self.first: int | None = None
        """The number of the first command that this worker has got, once that is known."""

    def put(self, slot: Slot, value: Any) -> bool:
        """Fills a slot. Returns false if nobody will take it."""
        if (promise := self._meet(slot)) is not None:
            promise._resolve(lambda: value)
        return promise is not None

    def take(self, slot: Slot) -> Future[Any]:
        return self._meet(slot) or _broken(Promise(process()))

    def abandon(self, slot: Slot) -> None:
        """Forgets a slot that has been taken and will not be filled."""
        with self._lock:
            self._slots.pop(slot, None)

    def withdraw(self, slot: Slot) -> bool:
        """Makes a filled slot give an error instead. Returns false if it has been taken."""
        with self._lock:
            if is_there := slot in self._slots:
                self._slots[slot] = _broken(Promise(process()))
            return is_there

    def begin_at(self, number: int) -> list[Any]:
        """Says that earlier commands went to this proc's predecessor.

        Returns the values that were put for those.
        """
        with self._lock:
            self.first = number
            missed = [self._slots.pop(slot) for slot in list(self._slots) if slot[0] < number]
        for promise in missed:
            if promise._outcome is None:
                _broken(promise)
        return [each._outcome[0] for each in missed if each._outcome and each._outcome[0]]

    def _meet(self, slot: Slot) -> Promise[Any] | None:
        with self._lock:
            if self.first is not None and slot[0] < self.first:
                return None
            if (promise := self._slots.pop(slot, None)) is None:
                promise = self._slots[slot] = Promise(process())
            return promise


def _broken(promise: Promise[Any]) -> Promise[Any]:
    def fail() -> None:
        raise lost_error()

    return promise._resolve(fail)


_by_pool: dict[int, Rendezvous] = {}


def rendezvous_of(mailbox: int) -> Rendezvous:
    """Gives that of this proc's worker in a pool. An actor may need it before the worker runs."""
    return _by_pool.setdefault(mailbox, Rendezvous())


class _AnyOf(Pending[bool]):
    def __init__(self, *futures: Future[Any]) -> None:
        self._here = process()
        self._futures = futures

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        for future in self._futures:
            future._subscribe(doorbell)

    def _poll(self) -> bool | None:
        return any(future._poll() is not None for future in self._futures) or None


def wait_for_any(futures: Iterable[Future[Any]], timeout: float = math.inf) -> bool:
    return block(_AnyOf(*futures), timeout) is not None
