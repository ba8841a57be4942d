"""Follows a job's events: it logs each once, and tracks the job's progress and its ending."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import astuple

from roost._core import BugDetector, Cause, ReplicaOutcome
from roost._launch.display import open_display
from roost._launch.endings import Ending, Summary, failure
from roost._launch.event_writer import EventWriter
from roost._launch.plan import Program
from roost._run.event_log import EventLog
from roost._run.events import (
    Checkpointed,
    Committed,
    Event,
    Fault,
    Halted,
    Joined,
    Measured,
    Placed,
    Resumed,
    Retired,
    Started,
)
from roost._run.history import ALREADY_LOGGED, History
from roost._run.progress import State
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings

# A trainer that reports one of these has only heard that the job cannot go on.
_CONSEQUENCES = (Cause.STATE_LOST, Cause.TOO_FEW_REPLICAS, Cause.NO_MAJORITY)


class Tracker:
    """`history` is what earlier controllers have logged. `observe` sees each new event."""

    def __init__(
        self,
        settings: JobSettings,
        folder: RunFolder,
        log: EventLog,
        history: History | None = None,
        program: Program | None = None,
        observe: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self._settings, self._observe = settings, observe
        self._history = history or History(settings.replicas, time.time())
        self.progress = self._history.progress
        self.progress.min_replicas = settings.min_replicas
        self.display = open_display(self.progress, program)
        self.writer = EventWriter(folder, log, self.display)
        self.ending = Ending(settings, self.progress, self._history.checkpoint, folder.path)
        self.has_lighthouse = self._history.lighthouse_host is not None
        self.is_catching_up = False
        """The events are old ones, and what went wrong in them may have been cured since."""
        self._bugs = BugDetector()
        self._suspects: deque[Fault] = deque(maxlen=BugDetector.REMEMBERED)  # The newest first.
        self._finished_at: float | None = None

    def handle(self, event: Event, stamp: float | None) -> None:
        """Raises JobFailed if the event shows a bug in the program."""
        is_logged = self._history.has_logged(event, stamp)
        if is_logged and not isinstance(event, Retired | Checkpointed):
            return
        news = self._apply(event, stamp)
        for each in [] if is_logged else news:
            self.writer.record(each, stamp)
            self._observe(each)
        if isinstance(event, Fault) and news:
            self._look_for_bug(event, stamp or time.time())

    def summary(self) -> Summary:
        progress = self.progress
        seconds = (self._finished_at or time.time()) - self._history.began
        return Summary(
            progress.step, progress.loss, seconds, progress.faults, progress.seconds_lost
        )

    def _apply(self, event: Event, stamp: float | None) -> list[Event]:
        """Returns what there is to log."""
        progress, ending, now = self.progress, self.ending, time.monotonic()
        match event:
            case Started(replica=int(replica)):
                progress.on_trainer_started(replica)
            case Started("lighthouse"):
                self.has_lighthouse = True
            case Placed():
                progress.on_placed(event.replica)
            case Joined():
                if not event.donors and event.exact_shares is not None:
                    replicas = self._settings.replicas
                    self.writer.warn_if_a_loss_doubles_the_step(event.exact_shares, replicas)
                return [event] if progress.on_joined(event) else []
            case Committed():
                return list(progress.on_committed(event, stamp or time.time()))
            case Measured() if progress.is_undone(event.epoch):
                return []
            case Checkpointed():
                return [event] if ending.on_checkpoint(event.step, event.on_leaving, now) else []
            case Resumed():
                ending.on_resumed(event.step, now, is_past=self.is_catching_up)
                progress.on_resumed(event)
            case Fault() if event.kind in _CONSEQUENCES:
                ending.halt(event.cause, now)
                return []
            case Fault():
                progress.on_fault(event)
            case Retired():
                progress.on_retired(event)
                if event.how is ReplicaOutcome.FINISHED:
                    is_old = stamp == ALREADY_LOGGED
                    self._finished_at = self._history.last_step_at if is_old else stamp
                ending.on_retired(event, now)
            case Halted():
                (ending.give_up if event.can_checkpoint else ending.halt)(event.reason, now)
        return [event]

    def _look_for_bug(self, fault: Fault, when: float) -> None:
        at = fault.position
        # A replica that cannot start is no reason to stop others that are training.
        if fault.origin is None or (at is None and self.progress.replicas_in(State.TRAINING)):
            return
        position = None if at is None else BugDetector.Position(*astuple(at))
        self._suspects.appendleft(fault)
        age = self._bugs.add(
            BugDetector.Occurrence(
                fault.origin, position, fault.replica, fault.host, fault.gpu, when
            )
        )
        if age is None or self.is_catching_up:
            return
        if fault.kind is Cause.DIVERGED:
            raise failure(
                self._suspects[age],
                "replicas keep diverging. Give the Replica all that outlives a step as its state "
                "(optimizer, schedule), and update it on every replica alike",
            )
        raise failure(
            self._suspects[age], "the same exception came back, so a restart cannot cure it"
        )
