"""What the supervisors on a job's hosts have in common. They can do without their controller."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

from roost._core import Cause
from roost._launch.plan import Plan
from roost._launch.reports import Entry, Report
from roost._launch.signals import take_hangup_for_sigterm
from roost._launch.site import HostInfo
from roost._launch.supervisors.journal import Journal
from roost._launch.supervisors.step_reports import Backlog, Logged
from roost._run.events import Advanced, CheckpointTrouble
from roost._run.remote_store import StoreServer
from roost.actor import Actor, Future, MeshFailure, UndeliverableMessage, context, endpoint
from roost.actor._main_thread import exit_now, on_main_thread

_P = ParamSpec("_P")

_START_SECONDS = 600


def fails_the_actor(method: Callable[_P, None]) -> Callable[_P, None]:
    """For an endpoint that the actor's own threads call, since nobody reads their replies."""

    @functools.wraps(method)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception:
            context().actor_instance.abort(traceback.format_exc())

    return guarded


class JobMember(Actor):
    """Writes to others that may have died at any moment, which their supervisors see to."""

    def _handle_undeliverable_message(self, message: UndeliverableMessage) -> bool:
        return True


class ReportTaker(JobMember):
    """What the hosts can call of the JobSupervisor."""

    @endpoint
    def take_reports(self, entries: Sequence[Entry]) -> None:
        raise NotImplementedError

    @endpoint
    def is_another_leaving(self, replica: int) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class ControllerActors:
    job: ReportTaker
    files: StoreServer
    views: StoreServer
    """The same store, so that no copy of a checkpoint holds the lighthouse up."""


class Supervisor(JobMember):
    """It does nothing until `start`, which a detached job sends once it has recorded this one."""

    def __init__(self, supervisor_id: int, plan: Plan, controller: ControllerActors) -> None:
        self._id, self._plan, self._controller = supervisor_id, plan, controller
        self._own_mesh: Any = None
        self._journal: Journal | None = None
        self._stamp = 0.0
        self._backlog = Backlog()
        self._ticks_alone = 0  # Since the controller was last heard from.
        self._may_end = False
        self._has_notice = False
        # If its controller dies before that, no other will know of it.
        self._expiry = call_later(_START_SECONDS, lambda: exit_now(0))
        on_notice(self._on_notice)

    @endpoint
    def start(self, own_mesh: Supervisor) -> None:
        self._start(own_mesh)

    @endpoint
    def attach(self, own_mesh: Supervisor, controller: ControllerActors) -> None:
        """From a new controller."""
        self._controller, self._ticks_alone = controller, 0
        if self._journal is not None:
            self._journal.seal()
        self._on_attached()
        self._start(own_mesh)

    @endpoint
    def controller(self) -> ControllerActors:
        return self._controller

    @endpoint
    def ping(self, logged: Logged | None = None) -> None:
        self._ticks_alone = 0
        if logged is not None:
            self._backlog.forget(logged)

    @endpoint
    @fails_the_actor
    def receive(self, message: object) -> None:
        """From its children, and from the other supervisors."""
        self._receive(message)
        self._act()

    @endpoint
    @fails_the_actor
    def tick(self) -> None:
        self._ticks_alone += 1
        # Its host ends with its last proc, and so goes back to the scheduler.
        if self._may_end and self._is_alone_for(self._plan.settings.host_timeout):
            exit_now(0)
        self._tick()
        self._act()

    @endpoint
    @fails_the_actor
    def wake(self) -> None:
        self._act()

    @endpoint
    def forget_until(self, stamp: float) -> None:
        if self._journal is not None:
            self._journal.forget_until(stamp)

    @endpoint
    def allow_end(self) -> None:
        """Training is over, and all that a later controller needs is in the run folder."""
        self._may_end, self._ticks_alone = True, 0

    def _receive(self, message: object) -> None:
        raise NotImplementedError

    def _tick(self) -> None:
        raise NotImplementedError

    def _carry_out_actions(self) -> None:
        """All that its policy has decided since the last call."""
        raise NotImplementedError

    def _on_attached(self) -> None:
        pass

    def _on_notice(self) -> None:
        """On the main thread."""
        self._has_notice = True

    def _start(self, own_mesh: Supervisor) -> None:
        if self._own_mesh is None:
            self._own_mesh = own_mesh
            self._expiry.cancel()
            repeat(own_mesh.tick.call_one, self._plan.tick_seconds)
        self._act()

    def _act(self) -> None:
        if self._own_mesh is not None:
            self._carry_out_actions()

    def _is_alone_for(self, seconds: float) -> bool:
        return self._ticks_alone > self._plan.ticks_in(seconds)

    def _knows_of_notice(self) -> bool:
        """A signal that has come to another thread does not wake the main one, and this does."""
        on_main_thread(lambda: None)
        return self._has_notice

    def _keep_journal_on(self, host: HostInfo) -> None:
        if self._plan.settings.detach:
            self._journal = Journal(host.root / host.journals, self._id)

    def _report(self, report: Report) -> None:
        self._report_all([(time.time(), report)])

    def _report_all(self, reports: Iterable[tuple[float, Report]]) -> None:
        """Each comes with its time. Only `Advanced` overtakes a step that is kept back."""
        entries: list[Entry] = []
        for when, report in reports:
            entry = self._stamped(when, report)
            is_kept = self._backlog.keeps(entry)
            if not (is_kept or isinstance(report, Advanced)):
                entries += self._backlog.take()
            if self._journal is not None:
                self._journal.append(entry)
            if not is_kept:
                entries.append(entry)
        if entries:
            self._controller.job.take_reports.broadcast(entries)

    def _stamped(self, when: float, report: Report) -> Entry:
        self._stamp = max(when, math.nextafter(self._stamp, math.inf))
        return Entry(self._stamp, self._id, report)


def cause_of_failure(failure: MeshFailure) -> Cause:
    return Cause.CRASH if failure.proc_died else Cause.EXCEPTION


def not_uploaded(step: int, error: OSError) -> CheckpointTrouble:
    cause = f"it could not be copied to the run folder: {error}"
    return CheckpointTrouble(step, "unwritten", cause)


def repeat(call: Callable[[], Future[None]], seconds: float) -> None:
    """Calls an endpoint now and then, each time after the last has returned, until it is gone."""

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # The actor, or the whole runtime, has ended.
            while True:
                time.sleep(seconds)
                call().get()

    threading.Thread(target=run, name="roost-clock", daemon=True).start()


def call_later(seconds: float, call: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), call)
    timer.daemon = True
    timer.start()
    return timer


def on_notice(action: Callable[[], None]) -> None:
    """The host agent passes its notice on as SIGTERM."""
    on_main_thread(lambda: signal.signal(signal.SIGTERM, lambda number, frame: action()))
    on_main_thread(take_hangup_for_sigterm)
