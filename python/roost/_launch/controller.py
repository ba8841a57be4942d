"""The main thread of a job's controller: it follows events, runs drills and calls the end."""

from __future__ import annotations

import math
import os
import signal
import socket
import time
from collections.abc import Collection, Mapping

from roost._common.output import say
from roost._common.procfs import is_stopped
from roost._core import Cause
from roost._launch import reports
from roost._launch.endings import (
    Detached,
    Interrupted,
    JobFailed,
    Summary,
    failure,
    result_missing,
)
from roost._launch.plan import Plan
from roost._launch.reports import Stamped, ToController
from roost._launch.scheduler_thread import SchedulerThread
from roost._launch.signals import Interrupts
from roost._launch.stalls import StallDetector
from roost._launch.supervisors.job import COPY_SECONDS, JobSupervisor
from roost._launch.supervisors.step_reports import Logged
from roost._launch.tracker import Tracker
from roost._run.drills import DrillSchedule
from roost._run.event_log import EventLog
from roost._run.events import (
    Advanced,
    Checkpointed,
    CheckpointTrouble,
    Committed,
    Fault,
    Joining,
    Resumed,
    Started,
)
from roost._run.progress import State
from roost.actor import Channel, SupervisionError, this_proc
from roost.actor._runtime import process
from roost.actor._workers import Host

_POLL_SECONDS = 0.1
_MESSAGES_PER_TURN = 256
_END_SECONDS = 30
_POLLS_OF_A_STOPPED_AGENT = 10


class Controller:
    """`start` or `attach` runs the job to its end. Without a scheduler, the job has one machine."""

    def __init__(
        self, plan: Plan, log: EventLog, tracker: Tracker, scheduler: SchedulerThread | None
    ) -> None:
        self._plan, self._settings, self._log = plan, plan.settings, log
        self._tracker, self._scheduler = tracker, scheduler
        self._progress, self._ending = tracker.progress, tracker.ending
        # One that was due at a step that has passed has struck, or had no controller to run it.
        self._drills = [
            (spec, DrillSchedule(drill, plan.settings.procs_per_replica))
            for spec, drill in zip(plan.settings.inject, plan.settings.drills, strict=True)
            if (drill.step or math.inf) > self._progress.step
        ]
        self._struck: set[int] = set()  # By a drill, and not yet known to be down.
        self._stalls = StallDetector(plan.settings.hang_timeout)
        self._interrupts = Interrupts()
        self._leaves_by: int | None = None  # A signal, for which a detached job is not yet ready.
        self._last_poll = time.monotonic()
        self._polls_of_stopped_agent = 0
        self._port, self._inbox = Channel[Stamped].open()
        self._port.return_undeliverable = False

    def start(self, hosts: Collection[Host] | None) -> Summary:
        self._job = this_proc().spawn("job", JobSupervisor, self._plan, self._port, False)
        if hosts is None:
            self._tracker.handle(Started("host", socket.gethostname(), _agent_pid()), None)
        self._job.start.broadcast(self._job, None if hosts is None else list(hosts))
        return self._follow(hosts or ())

    def attach(self, hosts: Collection[Host], absent: Mapping[str, str]) -> Summary:
        """`absent` has the cause for each host that was not reached."""
        self._job = this_proc().spawn("job", JobSupervisor, self._plan, self._port, True)
        self._tracker.is_catching_up = True
        self._job.attach.broadcast(self._job, absent)
        return self._follow(hosts)

    def _follow(self, hosts: Collection[Host]) -> Summary:
        try:
            with self._interrupts:
                self._train(hosts)
        finally:
            self._tracker.display.close()
        if missing := self._end_supervisors():
            raise result_missing(missing, self._plan.root)
        for spec, drill in self._drills:
            if not drill.has_struck:
                say(f"warning: the job ended before the drill {spec} could strike")
        return self._tracker.summary()

    def _train(self, hosts: Collection[Host]) -> None:
        try:
            while self._tracker.is_catching_up:
                self._take_turn()
            if self._scheduler is not None:
                self._scheduler.start(hosts, self._job, lambda news: self._port.send((None, news)))
            while not self._ending.is_over(time.monotonic()):
                self._take_turn()
        except (JobFailed, Interrupted) as ending:
            self._halt()
            self._end_supervisors()
            if isinstance(ending, Interrupted):  # There may be a newer checkpoint by now.
                raise Interrupted(ending.signal, self._ending.advice) from None
            raise
        self._halt()

    def _take_turn(self) -> None:
        # The rest of a turn takes time for each replica, so it serves all that has queued up.
        for count in range(_MESSAGES_PER_TURN):
            try:
                stamp, message = self._inbox.recv().get(0 if count else _POLL_SECONDS)
            except TimeoutError:
                break
            finally:
                self._check_agent()
            self._receive(message, stamp)
        self._handle_signal()
        if self._tracker.is_catching_up:
            return
        if self._is_time_to_poll():
            self._continue_agent()
            self._take_requests()
            self._watch_for_stalls()
            if (last := self._progress.last) is not None:
                self._job.note_logged.broadcast(Logged(last.epoch, last.step))
        if not self._ending.has_begun:
            self._run_drills()
        if self._ending.take_wind_down_request():
            self._job.wind_down.broadcast()
        self._tracker.display.refresh()

    def _receive(self, message: ToController, stamp: float | None) -> None:
        scheduler, now = None if self._ending.has_begun else self._scheduler, time.monotonic()
        match message:
            case reports.Steps(steps):
                for when, step in steps:
                    self._receive(step, when)
            case reports.ReplaceHost(host, avoid):
                if scheduler is not None:
                    scheduler.replace(host, avoid)
            case reports.RenewHosts(hosts):
                if scheduler is not None:
                    self._note("every host has left on notice")
                    scheduler.renew(hosts)
            case reports.NotRenewed():
                self._ending.on_interrupt(signal.SIGTERM, now)
            case reports.HostsEnded(reason):
                self._ending.on_hosts_ended(reason, now)
            case reports.OutOfTouch():
                raise Detached(None)
            case reports.CaughtUp():
                self._log.write("attached")
                self._note(f"attached at step {self._progress.step}")
                self._tracker.is_catching_up = False
            case reports.Receipt():
                if self._log.sync():
                    self._job.confirm.broadcast(message)
            case reports.Stacks(replica, by_rank):
                self._stalls.on_stacks(replica, by_rank)
            case reports.Writing(replica):
                self._note(f"replica {replica} finishes its checkpoint first")
            case reports.Stopped():
                pass
            case Started(replica=int(mover)) | Joining(mover) | Committed(mover) | Advanced(mover):
                self._stalls.on_progress(mover, now)
                self._tracker.handle(message, stamp)
            case _:
                if isinstance(message, Fault) and message.replica is not None:
                    self._struck.discard(message.replica)
                self._tracker.handle(message, stamp)

    def _halt(self) -> None:
        """Ends the trainers, but lets them finish a checkpoint that is being written."""
        if process().core.orphaned:
            return
        self._job.halt.broadcast()
        deadline = time.monotonic() + self._plan.write_seconds + COPY_SECONDS
        while time.monotonic() < deadline and not process().core.orphaned:
            if self._is_time_to_poll():
                self._continue_agent()
            try:
                stamp, message = self._inbox.recv().get(_POLL_SECONDS)
            except TimeoutError:
                continue
            if isinstance(message, reports.Stopped):
                return
            if isinstance(message, reports.Steps):  # The log must have those of that checkpoint.
                for when, report in message.reports:
                    if isinstance(report, Committed):
                        for step in self._progress.on_committed(report, when):
                            self._tracker.writer.record(step, when)
            elif isinstance(message, Checkpointed | CheckpointTrouble | Resumed | reports.Writing):
                self._receive(message, stamp)

    def _end_supervisors(self) -> str:
        """Those on this machine end with its host agent. Says why results are missing, if so."""
        if self._scheduler is None:
            return ""
        self._scheduler.stop()
        try:
            return self._job.finish.call_one().get(COPY_SECONDS + _END_SECONDS)
        except (TimeoutError, SupervisionError) as error:
            return f"the hosts could not be asked for it ({error})"

    def _handle_signal(self) -> None:
        number = self._interrupts.take()
        if self._settings.detach:
            if number is not None and not self._tracker.has_lighthouse:
                self._note("leaving once the job has begun; interrupt again to leave it unbegun")
            self._leaves_by = number or self._leaves_by
            if self._leaves_by and self._tracker.has_lighthouse:
                raise Detached(self._leaves_by)
        elif number == signal.SIGHUP and self._ending.is_interrupted:
            return
        elif number is not None and self._ending.on_interrupt(number, time.monotonic()):
            self._note("stopping at the end of the step; interrupt again to stop at once")

    def _check_agent(self) -> None:
        if not process().core.orphaned:
            return
        if self._settings.detach:
            raise Detached(None)
        fault = Fault("host", None, Cause.CRASH, "its host agent was lost", socket.gethostname())
        self._tracker.writer.record(fault)
        raise failure(fault, "every process of the job has ended with that")

    def _continue_agent(self) -> None:
        """While it is stopped no death is noticed, and nothing starts."""
        is_frozen = is_stopped(_agent_pid())
        self._polls_of_stopped_agent = self._polls_of_stopped_agent + 1 if is_frozen else 0
        if self._polls_of_stopped_agent >= _POLLS_OF_A_STOPPED_AGENT:
            self._polls_of_stopped_agent = 0
            cause = "its host agent was frozen, and has been continued"
            self._tracker.handle(
                Fault("host", None, Cause.SILENT, cause, socket.gethostname()), None
            )
            os.kill(_agent_pid(), signal.SIGCONT)

    def _watch_for_stalls(self) -> None:
        now, stalls = time.monotonic(), self._stalls
        running = self._progress.replicas_in(State.STARTING, State.HEALING, State.TRAINING)
        if replicas := stalls.whom_to_ask(running if self._tracker.has_lighthouse else (), now):
            self._job.ask_for_stacks.broadcast(replicas)
        if (stalled := stalls.take_report(self._settings.procs_per_replica, now)) is not None:
            self._tracker.writer.record(stalled)

    def _is_time_to_poll(self) -> bool:
        if is_time := time.monotonic() - self._last_poll >= _POLL_SECONDS:
            self._last_poll = time.monotonic()
        return is_time

    def _take_requests(self) -> None:
        """Those of `roost add` and `roost stop`."""
        folder = self._plan.folder
        for _ in range(0 if self._ending.has_begun else folder.take_requests("add")):
            self._tracker.writer.record_addition(replica := self._progress.add_replica())
            self._job.add_replica.broadcast(replica)
        if folder.take_requests("stop") and not self._ending.is_interrupted:
            if not self._ending.has_begun:
                self._note("stopping at the end of the step, as asked")
            self._ending.on_interrupt(signal.SIGTERM, time.monotonic())

    def _run_drills(self) -> None:
        for _, schedule in self._drills:
            holders = set(self._progress.replicas_in(State.TRAINING)) - self._struck
            if drill := schedule.take_if_due(time.monotonic(), self._progress.step, holders):
                self._job.run_drill.broadcast(drill)
                if drill.replica is not None:
                    self._struck.add(drill.replica)

    def _note(self, text: str) -> None:
        self._tracker.display.note(text, "yellow")


def _agent_pid() -> int:
    agent = process().agent
    assert agent is not None
    return agent.pid
