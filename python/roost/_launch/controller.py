"""The main thread of a job's controller: it follows events, runs drills and calls the end."""

from __future__ import annotations

import math
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from roost._launch.chronicle import Chronicle
from roost._launch.display import open_display, say
from roost._launch.endings import Ending, failure
from roost._launch.events import (
    Checkpointed,
    Committed,
    Event,
    Fault,
    Halted,
    Joined,
    Resumed,
    Retired,
    Started,
)
from roost._launch.membership import Checkpoints, Directions, Rerun, new_run_id
from roost._launch.options import InputError
from roost._launch.plan import Plan, Program
from roost._launch.progress import Progress, State
from roost._launch.restarts import BugDetector
from roost._launch.run_folder import FORMAT, Earlier, EventLog, RunFolder
from roost._launch.settings import JobSettings
from roost._launch.supervisors import CHECKS_PER_SILENCE_TIMEOUT, JobActor
from roost.actor import Channel, this_proc
from roost.actor._runtime import process
from roost.actor._shutdown import shut_down
from roost.config import configure

_TICK_SECONDS = 0.1
_WAIT_FOR_ANSWER_SECONDS = 30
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


def run_job(
    settings: JobSettings,
    program: Program,
    folder: RunFolder,
    earlier: Earlier | None,
    *,
    recorded: Mapping[str, Any],
    total_steps: int | None = None,
    prepare: Callable[[], None] = lambda: None,
    results: Callable[[], Mapping[str, Any]] = dict,
    rerun: Rerun | None = None,
    observe: Callable[[Event], None] = lambda event: None,
) -> tuple[Summary, Mapping[str, Any]]:
    """Claims the folder and runs the job. No process of it is left when this returns or raises.

    `prepare` runs once the folder is claimed. `recorded` and `results` go into the log's first and
    last events. `observe` sees what is logged, and may end the job by raising.
    """
    log = folder.claim(earlier)
    try:
        run_id = new_run_id() if earlier is None else earlier.started["run_id"]
        resolved = {**asdict(settings), "out": str(folder.path), "directory": str(Path.cwd())}
        log.write("run_started", format=FORMAT, run_id=run_id, **resolved, **recorded)
        prepare()
        directions = Directions(
            settings.batch,
            settings.method(),
            Checkpoints(folder.checkpoints, settings.checkpoint_every, settings.keep_checkpoints),
            earlier is not None and earlier.resumable,
            settings.hash_every,
            rerun,
        )
        controller = _Controller(settings, folder, log, total_steps, observe)
        summary = controller.run(run_id, program, directions)
        outputs = results()
        log.write("run_finished", **asdict(summary), **outputs)
        return summary, outputs
    except BaseException as error:
        log.write(
            "run_stopped", cause=str(error) if isinstance(error, Exception) else "interrupted"
        )
        raise
    finally:
        shut_down()
        folder.tidy()
        log.close()


def add_replicas(folder: RunFolder, count: int) -> None:
    if not (folder.is_running() and folder.work.is_dir()):
        raise InputError(f"no job is running in {folder.path}")
    request = folder.request_replicas(count)
    deadline = time.monotonic() + _WAIT_FOR_ANSWER_SECONDS
    while request.exists() and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS / 5)
    if request.exists() or not folder.is_running():
        request.unlink(missing_ok=True)
        raise InputError(f"the job in {folder.path} has ended, or does not answer")
    say(f"Replicas added: {count}. They join once they have healed.")


class _Controller:
    def __init__(
        self,
        settings: JobSettings,
        folder: RunFolder,
        log: EventLog,
        total_steps: int | None,
        observe: Callable[[Event], None],
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._observe = observe
        self._drills = settings.drills()
        self._progress = Progress(settings.replicas)
        self._display = open_display(self._progress, total_steps)
        self._chronicle = Chronicle(log, self._display)
        self._ending = Ending(settings, self._progress)
        self._bugs = BugDetector()
        self._struck: set[int] = set()  # By a drill, and not yet known to be down.
        self._faults_survived = 0
        self._last_check = self._last_look = time.monotonic()
        self._usual_handlers: dict[int, Any] = {}
        self._signal: int | None = None

    def run(self, run_id: str, program: Program, directions: Directions) -> Summary:
        began = time.monotonic()
        try:
            configure(enable_log_forwarding=False)  # Trainers write to the terminal, or to logs.
            port, inbox = Channel[Event].open()
            port.return_undeliverable = False
            agent = process().agent
            assert agent is not None
            self._handle(Started("host", socket.gethostname(), agent.pid))
            folder = self._folder
            plan = Plan(run_id, self._settings, program, directions, folder.work, folder.logs, port)
            plan.view_store.mkdir()
            job = this_proc().spawn("job", JobActor, plan)
            job.start.broadcast(job)
            self._usual_handlers = {
                each: signal.signal(each, self._on_signal) for each in _INTERRUPTS
            }
            while not self._ending.is_over(time.monotonic()):
                try:
                    event = inbox.recv().get(_TICK_SECONDS)
                except TimeoutError:
                    event = None
                self._check_host()
                if event is not None:
                    self._handle(event)
                self._heed_signal(job)
                self._prompt_supervisor(job)
                if not self._ending.has_begun:
                    self._add_requested(job)
                    self._run_drills(job)
                self._display.refresh()
        finally:
            self._restore_handlers()
            self._display.close()
        for spec, drill in zip(self._settings.inject, self._drills, strict=True):
            if not drill.has_struck:
                say(f"warning: the job ended before the drill {spec} could strike")
        progress = self._progress
        loss = (
            None if progress.last is None or math.isnan(progress.last.loss) else progress.last.loss
        )
        seconds = time.monotonic() - began
        return Summary(progress.step, loss, seconds, progress.faults, progress.seconds_lost)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = number
        self._restore_handlers()  # So that a second one ends the job at once.

    def _restore_handlers(self) -> None:
        for number, handler in self._usual_handlers.items():
            signal.signal(number, handler)

    def _heed_signal(self, job: JobActor) -> None:
        if self._signal is None:
            return
        number, self._signal = self._signal, None
        if self._ending.on_interrupt(number, time.monotonic()):
            self._display.note(
                "stopping at the end of the step; interrupt again to stop at once", "yellow"
            )
            job.wind_down.broadcast()

    def _check_host(self) -> None:
        if process().core.orphaned:
            fault = Fault("host", None, "crash", "its host agent was lost", socket.gethostname())
            self._chronicle.record(fault)
            raise failure(fault, "every process of the job has ended with that")

    def _handle(self, event: Event) -> None:
        progress, now = self._progress, time.monotonic()
        news = [event]
        match event:
            case Started(replica=int(replica)):
                progress.on_trainer_started(replica)
            case Joined():
                if not event.donors and event.exact_shares is not None:
                    replicas = self._settings.replicas
                    self._chronicle.warn_if_a_loss_doubles_the_step(event.exact_shares, replicas)
                news = [event] if progress.on_joined(event) else []
            case Committed():
                news = list(progress.on_committed(event, now))
            case Checkpointed():
                self._ending.on_checkpoint(event.step, event.on_leaving)
            case Resumed():
                self._ending.on_resumed(event.step, now)
                progress.on_resumed(event)
            case Fault() if event.kind in _CONSEQUENCES:
                self._ending.halt(event.cause, now)
                return
            case Retired():
                progress.on_retired(event)
                self._ending.on_retired(event, now)
            case Halted():
                self._ending.halt(event.reason, now)
        for each in news:
            self._chronicle.record(each)
            self._observe(each)
        if isinstance(event, Fault):
            self._on_fault(event)

    def _on_fault(self, fault: Fault) -> None:
        self._progress.on_fault(fault)
        if fault.replica is not None:
            self._struck.discard(fault.replica)
        # A replica that cannot start is no reason to stop others that are training.
        if fault.position is None and self._progress.replicas_in(State.TRAINING):
            return
        if (first := self._bugs.earlier_twin(fault, time.monotonic())) is None:
            return
        if fault.kind == "diverged":
            raise failure(
                first,
                "replicas keep diverging. Give the Replica all that outlives a step as its state "
                "(optimizer, schedule), and update it on every replica alike",
            )
        raise failure(first, "the same exception came back, so a restart cannot cure it")

    def _prompt_supervisor(self, job: JobActor) -> None:
        if self._progress.faults > self._faults_survived and not self._progress.unsurvived:
            self._faults_survived = self._progress.faults
            job.recovered.broadcast()
        interval = max(self._settings.silence_timeout, 1) / CHECKS_PER_SILENCE_TIMEOUT
        if time.monotonic() - self._last_check >= interval:
            self._last_check = time.monotonic()
            job.check.broadcast(self._progress.replicas_in(State.STARTING, State.HEALING))

    def _add_requested(self, job: JobActor) -> None:
        if time.monotonic() - self._last_look >= _TICK_SECONDS:
            self._last_look = time.monotonic()
            for _ in range(self._folder.take_requests()):
                job.add_replica.broadcast(self._progress.add_replica())

    def _run_drills(self, job: JobActor) -> None:
        for drill in self._drills:
            holders = set(self._progress.replicas_in(State.TRAINING)) - self._struck
            strike = drill.strike_if_due(time.monotonic(), self._progress.step, holders)
            if strike is not None:
                job.strike.broadcast(strike)
                if strike.replica is not None:
                    self._struck.add(strike.replica)
