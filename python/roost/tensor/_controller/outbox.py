"""The controller's commands, in one order for all meshes, on their way out in batches.

A worker waits only for commands that are earlier in that order, so nothing can deadlock.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import os
import pickle
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from roost import _core
from roost.actor import Future
from roost.actor._messaging.future import ValueOrError
from roost.actor._messaging.sending import wait_for_credit
from roost.actor._runtime import process, started_process
from roost.actor._shutdown import has_crashed
from roost.actor._waiting import block
from roost.config import duration_of
from roost.tensor._groups import POOL_NAME, WorkerGroup, WorkerPool, pack_cast

BATCH_COMMANDS = 512
_IDLE_FLUSH_SECONDS = 0.001
# The controller gets two windows ahead of the slowest worker at most.
_WINDOW_BYTES = 256 << 10
_LARGE_BYTES = 16 << 10


class Route:
    """One stream on one mesh."""

    def __init__(self, group: WorkerGroup, stream: int) -> None:
        self.group = group
        self.stream_id = stream


Receivers = tuple[WorkerPool, tuple[int, ...]]


class Outbox:
    def __init__(self) -> None:
        self.id = _core.random_id()
        # These number values and exchanges. An exchange takes its number and adds its commands
        # under the lock, so that a worker can tell by the number whether it has missed them.
        self.numbers = itertools.count(1)
        # Finalizers add to this, on any thread and amid any code, so adding takes no lock.
        self.queue: collections.deque[tuple[Route, Any]] = collections.deque()
        self.lock = threading.RLock()
        self.is_idle = True
        self.is_far_ahead = False
        self._doorbell = _core.Doorbell()
        self._thread: threading.Thread | None = None
        self._first_number = 0
        self._unsent: collections.deque[tuple[_core.Recipient, Any]] = collections.deque()
        self._window: set[Receivers] = set()
        self._window_bytes = 0
        self._closed_windows: collections.deque[list[Barrier]] = collections.deque()
        self._pools: dict[int, WorkerPool] = {}

    def start(self, pool: WorkerPool) -> None:
        with self.lock:
            self._pools[pool.mailbox] = pool
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._flush_when_idle, name="roost-outbox", daemon=True
                )
                self._thread.start()
                atexit.register(self._finish_at_exit)

    def add(self, route: Route, command: Any) -> None:
        self.queue.append((route, command))
        if self.is_idle:
            self.is_idle = False
            self._doorbell.ring()

    def issue(self, route: Route, command: Any) -> None:
        """Like `add`, but it may wait for the workers."""
        self.add(route, command)
        self.throttle()

    def throttle(self, added_bytes: int = 0) -> None:
        """Sends a batch that is full, and waits if the workers are far behind.

        The caller must not hold the lock.
        """
        if added_bytes >= _LARGE_BYTES or len(self.queue) >= BATCH_COMMANDS:
            self.flush()
        while True:
            with self.lock:
                self.is_far_ahead = len(self._closed_windows) > 1
                if not self.is_far_ahead:
                    return
                barriers = self._closed_windows.popleft()
            deadline = time.monotonic() + (timeout := duration_of("mailbox_timeout"))
            if not all(barrier.wait_until(deadline) for barrier in barriers):
                raise TimeoutError(
                    f"a tensor worker has not caught up in {timeout:g} s, the setting "
                    "mailbox_timeout; a remote function or an endpoint may be stuck"
                )

    def call(self, route: Route, ranks: Sequence[int], command: Any, convert: Any) -> Future[Any]:
        """Runs a command in its turn, and gives a future for what it returns."""
        with self.lock:
            self.flush()
            payload = pickle.dumps(command, 5)
            return route.group.pool.call(ranks, "answer", route.stream_id, payload, convert=convert)

    def flush(self) -> None:
        with self.lock:
            if self.queue:
                self._cut_batch()
            here = process()
            # While this waits, the actor's __supervise__ may run, and come here again.
            while self._unsent:
                if here.core.try_cast(*self._unsent[0], 0):
                    self._unsent.popleft()
                else:
                    wait_for_credit(here, self._unsent[0][0], POOL_NAME)
            if self._window_bytes >= _WINDOW_BYTES:
                window, self._window, self._window_bytes = self._window, set(), 0
                self._closed_windows.append([Barrier(*each) for each in window])
                self.is_far_ahead = len(self._closed_windows) > 1

    def has_workers_on(self, procs: int) -> bool:
        return any(pool.procs.id == procs for pool in list(self._pools.values()))

    def finish(self, procs: int | None, timeout: float) -> None:
        """Waits for all that has been issued, on one mesh of procs or on all."""
        deadline = time.monotonic() + timeout
        with self.lock:
            self.flush()
            pools = [pool for pool in self._pools.values() if procs in (None, pool.procs.id)]
            for pool in pools:
                del self._pools[pool.mailbox]
        for barrier in [Barrier(pool, pool.ranks) for pool in pools]:
            barrier.wait_until(deadline)

    def _cut_batch(self) -> None:
        take = self.queue.popleft
        entries = [take() for _ in range(len(self.queue))]
        runs = [
            (route, [command for _, command in run])
            for route, run in itertools.groupby(entries, key=lambda entry: entry[0])
        ]
        first, self._first_number = self._first_number, next(self.numbers)
        for receivers, groups in _divide(frozenset(route.group for route, _ in runs)):
            theirs = [(route.stream_id, run) for route, run in runs if route.group in groups]
            payload = pickle.dumps(theirs, 5)
            pool, ranks = receivers
            self._unsent.append((pool.recipient(ranks, "run"), pack_cast(first, payload)))
            self._window.add(receivers)
            self._window_bytes += len(payload)

    def _flush_when_idle(self) -> None:
        """Runs on a thread of its own, and sends what a program has left when it turns away."""
        here = process()
        while not here.ended:
            self._doorbell.wait(60)
            time.sleep(_IDLE_FLUSH_SECONDS)
            self.is_idle = True
            with contextlib.suppress(RuntimeError, TimeoutError):  # The next caller meets it too.
                self.flush()

    def _finish_at_exit(self) -> None:
        here = started_process()
        if here is not None and not here.ended and not has_crashed():
            with contextlib.suppress(KeyboardInterrupt):
                self.finish(None, duration_of("process_exit_timeout"))


class Barrier:
    """Tells when some workers have run all that was sent to them before."""

    def __init__(self, pool: WorkerPool, ranks: Sequence[int]) -> None:
        self._pool, self._ranks = pool, ranks
        self._drained = pool.call(ranks, "drain")

    def wait_until(self, deadline: float) -> bool:
        """Returns false if they have not done so by the deadline. It does not wait for the dead."""

        def await_outcome(drained: Future[Any]) -> ValueOrError | None:
            return block(drained, max(deadline - time.monotonic(), 0))

        if (outcome := await_outcome(self._drained)) is None or outcome[1] is None:
            return outcome is not None
        return all(map(await_outcome, [self._pool.call([rank], "drain") for rank in self._ranks]))


@functools.lru_cache(256)
def _divide(groups: Iterable[WorkerGroup]) -> list[tuple[Receivers, frozenset[WorkerGroup]]]:
    """Groups the workers that get the same batch, so that each batch takes one cast."""
    memberships = collections.defaultdict(list)
    for group in groups:
        for rank in group.ranks:
            memberships[group.pool, rank].append(group)
    classes = collections.defaultdict(list)
    for (pool, rank), among in memberships.items():
        classes[pool, frozenset(among)].append(rank)
    return [((pool, tuple(sorted(ranks))), among) for (pool, among), ranks in classes.items()]


outbox = Outbox()
os.register_at_fork(after_in_child=lambda: Outbox.__init__(outbox))
