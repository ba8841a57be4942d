"""How steps get from the trainers to the controller's log.

A trainer sends quick steps to its supervisor in batches. Only the leader's supervisor passes them
on. The others keep theirs until the controller has logged them, and pass them on when the members
change, so that the log has no gap whichever replica dies.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from roost._launch.reports import Entry
from roost._run.events import Committed, Measured

_LEADERS_SECONDS = 0.1
_FOLLOWERS_SECONDS = 1.0
_MOST_KEPT = 100_000


class Batch(NamedTuple):
    events: list[tuple[float, Committed | Measured]]
    """Each with its time."""


class Logged(NamedTuple):
    """The controller's newest step."""

    epoch: int = 0
    step: int = 0


def _role_in(step: Committed) -> tuple[int, bool]:
    """The recovery policies have to hear of each change in this."""
    return step.epoch, step.reporter in step.replicas


class Batcher:
    """Runs in a trainer, and is thread-safe. With `is_prompt` the leader does not batch."""

    def __init__(self, send: Callable[[Batch], None], is_prompt: bool) -> None:
        self._send = send
        self._leaders_seconds = 0 if is_prompt else _LEADERS_SECONDS
        self._seconds = self._leaders_seconds  # Between two batches.
        self._changed = threading.Condition()
        self._events: list[tuple[float, Committed | Measured]] = []
        self._sent_at = 0.0
        self._role: tuple[int, bool] | None = None
        self._is_timer_idle = False
        threading.Thread(target=self._flush_when_late, name="roost-steps", daemon=True).start()

    def add(self, event: Committed | Measured) -> None:
        with self._changed:
            self._events.append((time.time(), event))
            earlier = self._role
            if isinstance(event, Committed):
                self._role = _role_in(event)
                self._seconds = self._leaders_seconds if event.leads else _FOLLOWERS_SECONDS
            # The values of a step that has been sent do not wait for the next, which may be slow.
            is_late = isinstance(event, Measured) and len(self._events) == 1
            if (
                is_late
                or earlier != self._role
                or time.monotonic() - self._sent_at >= self._seconds
            ):
                self.flush()
            elif self._is_timer_idle:
                self._changed.notify()

    def flush(self) -> None:
        with self._changed:
            if self._events:
                batch, self._events, self._sent_at = Batch(self._events), [], time.monotonic()
                self._send(batch)

    def _flush_when_late(self) -> None:
        """It sleeps for twice the interval, so that it seldom wakes while steps keep coming."""
        with self._changed, contextlib.suppress(RuntimeError):  # The runtime has ended.
            while True:
                self._is_timer_idle = not self._events
                self._changed.wait(None if self._is_timer_idle else 2 * _LEADERS_SECONDS)
                if time.monotonic() - self._sent_at >= 2 * self._seconds:
                    self.flush()


class Backlog:
    """The steps that a supervisor has not passed on, and that the log may lack. No I/O."""

    def __init__(self) -> None:
        self._steps: collections.deque[tuple[Logged, Entry]] = collections.deque(maxlen=_MOST_KEPT)
        self._role: tuple[int, bool] | None = None

    def keeps(self, entry: Entry) -> bool:
        """False if it is to be passed on, after those that are kept."""
        if not isinstance(step := entry.report, Committed):
            return False
        earlier, self._role = self._role, _role_in(step)
        if step.leads or earlier != self._role:
            return False
        self._steps.append((Logged(step.epoch, step.step), entry))
        return True

    def forget(self, logged: Logged) -> None:
        """The newest stays, since it also tells how far this replica has got."""
        while len(self._steps) > 1 and self._steps[0][0] <= logged:
            self._steps.popleft()

    def take(self) -> list[Entry]:
        entries = [entry for _, entry in self._steps]
        self._steps.clear()
        return entries
