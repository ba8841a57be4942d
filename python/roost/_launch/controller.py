"""The main thread of a job's controller: it follows events, runs drills and calls the end."""

from __future__ import annotations

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from roost._common.output import say
from roost._common.procfs import is_stopped
from roost._launch.allocation import Tenancy
from roost._launch.display import open_display
from roost._launch.endings import Detached, Ending, Interrupted, JobFailed, failure, writing_seconds
from roost._launch.event_writer import Chronicle
from roost._launch.plan import Plan
from roost._launch.reports import (
    CaughtUp,
    Evacuated,
    HostsEnded,
    NotRenewed,
    OutOfTouch,
    Receipt,
    Released,
    Stacks,
    Stopped,
    ToController,
    Writing,
)
from roost._launch.stalls import Standstill
from roost._launch.supervisors.job_actor import COPY_SECONDS, JobActor, Stamped
from roost._launch.supervisors.restarts import BugDetector
from roost._run.events import (
    Advanced,
    Checkpointed,
    CheckpointTrouble,
    Committed,
    Event,
    Fault,
    Halted,
    Joined,
    Joining,
    Measured,
    Placed,
    Resumed,
    Retired,
    Started,
    Stranded,
)
from roost._run.history import Recollection
from roost._run.progress import Progress, State
from roost._run.run_folder import EventLog
from roost.actor import Channel, SupervisionError, this_proc
from roost.actor._runtime import process
from roost.actor._workers import Host

_TICK_SECONDS = 0.1
_MESSAGES_PER_TURN = 256
_END_SECONDS = 30
_LOOKS_AT_A_STOPPED_AGENT = 10
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
# A trainer that reports one of these has only heard that the job cannot go on.
_CONSEQUENCES = ("state_lost", "too_few_replicas", "no_majority")


@dataclass(frozen=True)
class Summary:
    steps: int
    loss: float | None
    seconds: float
    faults: int
    seconds_lost: float

    def __str__(self) -> str:
        loss = "" if self.loss is None else f", final loss {self.loss:.4f}"
        return (
            f"Finished {self.steps} steps in {self.seconds:.1f} s{loss}.\n"
            f"Faults survived: {self.faults}. Time lost to them: {self.seconds_lost:.1f} s."
        )


def result_missing(cause: object) -> JobFailed:
    return JobFailed(
        f"The job took its last step, but its result is not in the run folder: {cause}.\n"
        "The same command resumes from the last checkpoint."
    )


class Controller:
    def __init__(
        self,
        plan: Plan,
        log: EventLog,
        total_steps: int | None,
        tenancy: Tenancy | None,
        observe: Callable[[Event], None] = lambda event: None,
        past: Recollection | None = None,
    ) -> None:
        self._plan, self._settings = plan, plan.settings
        self._log = log
        self._scout = None if tenancy is None else tenancy.scout
        self._observe = observe
        self._past = past or Recollection(plan.settings.replicas, time.time())
        self._progress: Progress = self._past.progress
        # One that was due at a step that has passed has struck, or had no controller to run it.
        self._drills = {
            index: drill
            for index, drill in enumerate(plan.settings.drills())
            if (drill.step or math.inf) > self._progress.step
        }
        self._display = open_display(self._progress, total_steps)
        self._chronicle = Chronicle(log, self._display)
        self._ending = Ending(plan.settings, self._progress, self._past.checkpoint)
        self._bugs = BugDetector()
        self._standstill = Standstill(plan.settings.hang_timeout)
        self._looks_at_stopped_agent = 0
        self._struck: set[int] = set()  # By a drill, and not yet known to be down.
        self._faults_survived = 0
        self._is_catching_up = False
        self._last_look = time.monotonic()
        self._usual_handlers: dict[int, Any] = {}
        self._signal: int | None = None
        self._leaves_by: int | None = None  # A signal, for which a detached job is not yet ready.
        self._stands_alone = self._past.lighthouse_host is not None
        self._finished_at: float | None = None

        self._port, self._inbox = Channel[Stamped].open()
        self._port.return_undeliverable = False
        self._job = this_proc().spawn("job", JobActor, plan, self._port)

    def start(self, hosts: Collection[Host] | None) -> Summary:
        if hosts is None:
            agent = process().agent
            assert agent is not None
            self._handle(Started("host", socket.gethostname(), agent.pid), None)
        self._job.start.broadcast(self._job, None if hosts is None else list(hosts))
        return self._follow(hosts or ())

    def adopt(self, hosts: Collection[Host], absent: Mapping[str, str]) -> Summary:
        self._is_catching_up = True
        self._job.adopt.broadcast(self._job, absent)
        return self._follow(hosts)

    def _follow(self, hosts: Collection[Host]) -> Summary:
        try:
            heard = [*_INTERRUPTS]
            if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
                heard.append(signal.SIGHUP)
            self._usual_handlers = {each: signal.signal(each, self._on_signal) for each in heard}
            while self._is_catching_up:
                self._take_turn()
            if self._scout is not None:
                self._scout.start(hosts, self._job, lambda news: self._port.send((None, news)))
            while not self._ending.is_over(time.monotonic()):
                self._take_turn()
            self._halt()
        except (JobFailed, Interrupted) as ending:
            self._halt()
            self._end_stewards()
            if isinstance(ending, Interrupted):  # There may be a newer checkpoint by now.
                raise Interrupted(ending.signal, self._ending.checkpoint) from None
            raise
        finally:
            self._restore_handlers(*self._usual_handlers)
            self._display.close()
        if missing := self._end_stewards():
            raise result_missing(missing)
        for index, drill in self._drills.items():
            if not drill.has_struck:
                spec = self._settings.inject[index]
                say(f"warning: the job ended before the drill {spec} could strike")
        progress = self._progress
        loss = (
            None if progress.last is None or math.isnan(progress.last.loss) else progress.last.loss
        )
        seconds = (self._finished_at or time.time()) - self._past.began
        return Summary(progress.step, loss, seconds, progress.faults, progress.seconds_lost)

    def _take_turn(self) -> None:
        # The rest of a turn takes time for each replica, so it serves all that has queued up.
        for count in range(_MESSAGES_PER_TURN):
            try:
                stamp, message = self._inbox.recv().get(0 if count else _TICK_SECONDS)
            except TimeoutError:
                break
            finally:
                self._check_agent()
            self._receive(message, stamp)
        self._heed_signal()
        if self._is_catching_up:
            return
        if self._progress.faults > self._faults_survived and not self._progress.unsurvived:
            self._faults_survived = self._progress.faults
            self._job.recovered.broadcast()
        if self._is_time_to_look():
            self._continue_agent()
            self._take_requests()
            self._watch_for_standstill()
        if not self._ending.has_begun:
            self._run_drills()
        if self._ending.take_wish_to_wind_down():
            self._job.wind_down.broadcast()
        self._display.refresh()

    def _halt(self) -> None:
        """Ends the trainers, but lets them finish a checkpoint that is being written."""
        if process().core.orphaned:
            return
        self._job.halt.broadcast()
        deadline = time.monotonic() + writing_seconds(self._settings) + COPY_SECONDS
        while time.monotonic() < deadline and not process().core.orphaned:
            if self._is_time_to_look():
                self._continue_agent()
            try:
                stamp, message = self._inbox.recv().get(_TICK_SECONDS)
            except TimeoutError:
                continue
            if isinstance(message, Stopped):
                return
            if isinstance(message, Committed):  # The log must have the steps of that checkpoint.
                for step in self._progress.on_committed(message, stamp or time.time()):
                    self._chronicle.record(step, stamp)
            elif isinstance(message, Checkpointed | CheckpointTrouble | Resumed | Writing):
                self._receive(message, stamp)

    def _end_stewards(self) -> str:
        """Those on this machine end with its host agent. Says why results are missing, if so."""
        if self._scout is None:
            return ""
        self._scout.stop()
        try:
            return self._job.finish.call_one().get(COPY_SECONDS + _END_SECONDS)
        except (TimeoutError, SupervisionError) as error:
            return f"the hosts could not be asked for it ({error})"

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = number
        if number == signal.SIGHUP:  # A closing terminal and its shell both send it.
            self._usual_handlers.pop(number, None)
            signal.signal(number, signal.SIG_IGN)
        else:
            self._restore_handlers(*_INTERRUPTS)  # So that a second one ends the command at once.

    def _restore_handlers(self, *numbers: int) -> None:
        for number in self._usual_handlers.keys() & numbers:
            signal.signal(number, self._usual_handlers[number])

    def _heed_signal(self) -> None:
        number, self._signal = self._signal, None
        if self._settings.detach:
            if number is not None and not self._stands_alone:
                note = "leaving once the job has begun; interrupt again to leave it unbegun"
                self._display.note(note, "yellow")
            self._leaves_by = number or self._leaves_by
            if self._leaves_by and self._stands_alone:
                raise Detached(self._leaves_by)
        elif number == signal.SIGHUP and self._ending.is_interrupted:
            return
        elif number is not None and self._ending.on_interrupt(number, time.monotonic()):
            note = "stopping at the end of the step; interrupt again to stop at once"
            self._display.note(note, "yellow")

    def _check_agent(self) -> None:
        if not process().core.orphaned:
            return
        if self._settings.detach:
            raise Detached(None)
        fault = Fault("host", None, "crash", "its host agent was lost", socket.gethostname())
        self._chronicle.record(fault)
        raise failure(fault, "every process of the job has ended with that")

    def _continue_agent(self) -> None:
        """While it is stopped no death is noticed, and nothing starts."""
        agent = process().agent
        assert agent is not None
        is_frozen = is_stopped(agent.pid)
        self._looks_at_stopped_agent = self._looks_at_stopped_agent + 1 if is_frozen else 0
        if self._looks_at_stopped_agent >= _LOOKS_AT_A_STOPPED_AGENT:
            self._looks_at_stopped_agent = 0
            cause = "its host agent was frozen, and has been continued"
            fault = Fault("host", None, "silent", cause, socket.gethostname())
            self._chronicle.record(fault)
            self._progress.on_fault(fault)
            os.kill(agent.pid, signal.SIGCONT)

    def _watch_for_standstill(self) -> None:
        now, standstill = time.monotonic(), self._standstill
        running = self._progress.replicas_in(State.STARTING, State.HEALING, State.TRAINING)
        if replicas := standstill.whom_to_ask(running if self._stands_alone else (), now):
            self._job.ask_for_stacks.broadcast(replicas)
        if (stalled := standstill.take_report(self._settings.procs_per_replica, now)) is not None:
            self._chronicle.record(stalled)

    def _receive(self, message: ToController, stamp: float | None) -> None:
        match message:
            case Released(host, avoid):
                if self._scout is not None and not self._ending.has_begun:
                    self._scout.replace(host, avoid)
            case Evacuated(hosts):
                if self._scout is not None and not self._ending.has_begun:
                    self._display.note("every host has left on notice", "yellow")
                    self._scout.renew(hosts)
            case NotRenewed():
                self._ending.on_interrupt(signal.SIGTERM, time.monotonic())
            case HostsEnded(reason):
                self._ending.on_hosts_ended(reason, time.monotonic())
            case OutOfTouch():
                raise Detached(None)
            case CaughtUp():
                self._log.write("attached")
                self._is_catching_up = False
            case Receipt():
                if self._log.sync():
                    self._job.confirm.broadcast(message)
            case Stacks(replica, by_rank):
                self._standstill.on_stacks(replica, by_rank)
            case Writing(replica):
                self._display.note(f"replica {replica} finishes its checkpoint first", "yellow")
            case Stopped():
                pass
            case _:
                self._handle(message, stamp)

    def _handle(self, event: Event, stamp: float | None) -> None:
        progress, now = self._progress, time.monotonic()
        is_logged = self._past.has_logged(event, stamp)
        if is_logged and not isinstance(event, Retired | Checkpointed):
            return
        news = [] if is_logged else [event]
        match event:
            case Started(replica=int(mover)) | Joining(mover) | Committed(mover) | Advanced(mover):
                self._standstill.on_progress(mover, now)
        match event:
            case Started(replica=int(replica)):
                progress.on_trainer_started(replica)
            case Started("lighthouse"):
                self._stands_alone = True
            case Placed():
                progress.on_placed(event.replica)
            case Joined():
                if not event.donors and event.exact_shares is not None:
                    replicas = self._settings.replicas
                    self._chronicle.warn_if_a_loss_doubles_the_step(event.exact_shares, replicas)
                news = [event] if progress.on_joined(event) else []
            case Committed():
                news = list(progress.on_committed(event, stamp or time.time()))
            case Measured() if progress.is_undone(event.epoch):
                return
            case Checkpointed():
                if not self._ending.on_checkpoint(event.step, event.on_leaving, now):
                    return
            case Resumed():
                self._ending.on_resumed(event.step, now, is_past=self._is_catching_up)
                progress.on_resumed(event)
            case Fault() if event.kind in _CONSEQUENCES:
                self._ending.halt(event.cause, now)
                return
            case Retired():
                progress.on_retired(event)
                if event.how == "finished":
                    self._finished_at = self._past.last_step_at if stamp == 0 else stamp
                self._ending.on_retired(event, now)
            case Halted():
                self._ending.halt(event.reason, now)
            case Stranded():
                self._ending.give_up(event.reason, now)
        for each in news:
            self._chronicle.record(each, stamp)
            self._observe(each)
        if isinstance(event, Fault):
            self._on_fault(event, stamp or time.time())

    def _on_fault(self, fault: Fault, when: float) -> None:
        self._progress.on_fault(fault)
        if fault.replica is not None:
            self._struck.discard(fault.replica)
        # A replica that cannot start is no reason to stop others that are training.
        if fault.position is None and self._progress.replicas_in(State.TRAINING):
            return
        # What came back long ago may have been cured since. If not, it comes again.
        if (first := self._bugs.earlier_twin(fault, when)) is None or self._is_catching_up:
            return
        if fault.kind == "diverged":
            raise failure(
                first,
                "replicas keep diverging. Give the Replica all that outlives a step as its state "
                "(optimizer, schedule), and update it on every replica alike",
            )
        raise failure(first, "the same exception came back, so a restart cannot cure it")

    def _is_time_to_look(self) -> bool:
        if is_time := time.monotonic() - self._last_look >= _TICK_SECONDS:
            self._last_look = time.monotonic()
        return is_time

    def _take_requests(self) -> None:
        folder = self._plan.folder
        for _ in range(0 if self._ending.has_begun else folder.take_requests("add")):
            self._chronicle.record_addition(replica := self._progress.add_replica())
            self._job.add_replica.broadcast(replica)
        if folder.take_requests("stop") and not self._ending.is_interrupted:
            if not self._ending.has_begun:
                self._display.note("stopping at the end of the step, as asked", "yellow")
            self._ending.on_interrupt(signal.SIGTERM, time.monotonic())

    def _run_drills(self) -> None:
        for drill in self._drills.values():
            holders = set(self._progress.replicas_in(State.TRAINING)) - self._struck
            strike = drill.strike_if_due(time.monotonic(), self._progress.step, holders)
            if strike is not None:
                self._job.strike.broadcast(strike)
                if strike.replica is not None:
                    self._struck.add(strike.replica)
