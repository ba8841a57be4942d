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
from roost.actor._future import Outcome
from roost.actor._runtime import process, started_process
from roost.actor._sending import wait_for_credit
from roost.actor._shutdown import has_crashed
from roost.actor._waiting import block
from roost.config import _seconds
from roost.tensor._team import NAME, Crew, Team, message

BATCH_COMMANDS = 512
_LINGER_SECONDS = 0.001
# The controller gets two windows ahead of the slowest worker at most.
_WINDOW_BYTES = 256 << 10
_LARGE_BYTES = 16 << 10


class Route:
    """One stream on one mesh."""

    def __init__(self, team: Team, stream: int) -> None:
        self.team = team
        self.stream_id = stream


Receivers = tuple[Crew, tuple[int, ...]]


class Outbox:
    def __init__(self) -> None:
        self.id = _core.random_id()
        # Of values, and of exchanges. One of those takes its number and adds its commands under the
        # lock, so that a worker can tell by the number whether it has missed them.
        self.numbers = itertools.count(1)
        # Finalizers add to this, on any thread and amid any code, so adding takes no lock.
        self.queue: collections.deque[tuple[Route, Any]] = collections.deque()
        self.lock = threading.RLock()
        self.is_idle = True
        self.is_far_ahead = False
        self._doorbell = _core.Doorbell()
        self._thread: threading.Thread | None = None
        self._first_number = 0
        self._unsent: collections.deque[tuple[_core.Addressed, Any]] = collections.deque()
        self._window: set[Receivers] = set()
        self._window_bytes = 0
        self._closed_windows: collections.deque[list[Receipt]] = collections.deque()
        self._crews: dict[int, Crew] = {}

    def start(self, crew: Crew) -> None:
        with self.lock:
            self._crews[crew.mailbox] = crew
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._linger, name="roost-outbox", daemon=True
                )
                self._thread.start()
                atexit.register(self._finish_at_exit)

    def add(self, route: Route, command: Any) -> None:
        self.queue.append((route, command))
        if self.is_idle:
            self.is_idle = False
            self._doorbell.ring()

    def issue(self, route: Route, command: Any) -> None:
        """Like add, but it may wait for the workers."""
        self.add(route, command)
        self.pace()

    def pace(self, added_bytes: int = 0) -> None:
        """Without the lock. Sends a batch that is full, and waits if the workers are far behind."""
        if added_bytes >= _LARGE_BYTES or len(self.queue) >= BATCH_COMMANDS:
            self.flush()
        while True:
            with self.lock:
                self.is_far_ahead = len(self._closed_windows) > 1
                if not self.is_far_ahead:
                    return
                receipts = self._closed_windows.popleft()
            deadline = time.monotonic() + (timeout := _seconds("mailbox_timeout"))
            if not all(receipt.comes_by(deadline) for receipt in receipts):
                raise TimeoutError(
                    f"a tensor worker has not caught up in {timeout:g} s, the setting "
                    "mailbox_timeout; a remote function or an endpoint may be stuck"
                )

    def ask(self, route: Route, ranks: Sequence[int], command: Any, convert: Any) -> Future[Any]:
        """Runs a command in its turn, and gives what it returns."""
        with self.lock:
            self.flush()
            payload = pickle.dumps(command, 5)
            return route.team.crew.ask(ranks, "answer", route.stream_id, payload, convert=convert)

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
                    wait_for_credit(here, self._unsent[0][0], NAME)
            if self._window_bytes >= _WINDOW_BYTES:
                window, self._window, self._window_bytes = self._window, set(), 0
                self._closed_windows.append([Receipt(*each) for each in window])
                self.is_far_ahead = len(self._closed_windows) > 1

    def has_workers_on(self, procs: int) -> bool:
        return any(crew.procs.id == procs for crew in list(self._crews.values()))

    def finish(self, procs: int | None, timeout: float) -> None:
        """Waits for all that has been issued, on one mesh of procs or on all."""
        deadline = time.monotonic() + timeout
        with self.lock:
            self.flush()
            crews = [crew for crew in self._crews.values() if procs in (None, crew.procs.id)]
            for crew in crews:
                del self._crews[crew.mailbox]
        for receipt in [Receipt(crew, crew.ranks) for crew in crews]:
            receipt.comes_by(deadline)

    def _cut_batch(self) -> None:
        take = self.queue.popleft
        entries = [take() for _ in range(len(self.queue))]
        runs = [
            (route, [command for _, command in run])
            for route, run in itertools.groupby(entries, key=lambda entry: entry[0])
        ]
        first, self._first_number = self._first_number, next(self.numbers)
        for receivers, teams in _divide(frozenset(route.team for route, _ in runs)):
            theirs = [(route.stream_id, run) for route, run in runs if route.team in teams]
            payload = pickle.dumps(theirs, 5)
            crew, ranks = receivers
            self._unsent.append((crew.addressed(ranks, "run"), message(first, payload)))
            self._window.add(receivers)
            self._window_bytes += len(payload)

    def _linger(self) -> None:
        """Its own thread. It sends what a program leaves behind when it turns to other work."""
        here = process()
        while not here.ended:
            self._doorbell.wait(60)
            time.sleep(_LINGER_SECONDS)
            self.is_idle = True
            with contextlib.suppress(RuntimeError, TimeoutError):  # The next caller meets it too.
                self.flush()

    def _finish_at_exit(self) -> None:
        here = started_process()
        if here is not None and not here.ended and not has_crashed():
            with contextlib.suppress(KeyboardInterrupt):
                self.finish(None, _seconds("process_exit_timeout"))


class Receipt:
    """Tells when some workers have run all that was sent to them before."""

    def __init__(self, crew: Crew, ranks: Sequence[int]) -> None:
        self._crew, self._ranks = crew, ranks
        self._drained = crew.ask(ranks, "drain")

    def comes_by(self, deadline: float) -> bool:
        """The dead are not waited for."""

        def await_outcome(drained: Future[Any]) -> Outcome | None:
            return block(drained, max(deadline - time.monotonic(), 0))

        if (outcome := await_outcome(self._drained)) is None or outcome[1] is None:
            return outcome is not None
        return all(map(await_outcome, [self._crew.ask([rank], "drain") for rank in self._ranks]))


@functools.lru_cache(256)
def _divide(teams: Iterable[Team]) -> list[tuple[Receivers, frozenset[Team]]]:
    """Workers that are in the same teams get the same batch, in one cast."""
    memberships = collections.defaultdict(list)
    for team in teams:
        for rank in team.ranks:
            memberships[team.crew, rank].append(team)
    classes = collections.defaultdict(list)
    for (crew, rank), among in memberships.items():
        classes[crew, frozenset(among)].append(rank)
    return [((crew, tuple(sorted(ranks))), among) for (crew, among), ranks in classes.items()]


outbox = Outbox()
os.register_at_fork(after_in_child=lambda: Outbox.__init__(outbox))
