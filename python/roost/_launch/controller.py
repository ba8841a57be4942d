"""The main thread of a job's controller: it logs, shows, runs the drills and calls the end."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from roost._launch.display import open_display
from roost._launch.events import Committed, Event, Fault, Halted, Joined, Retired, Started
from roost._launch.membership import new_run_id
from roost._launch.plan import Plan, Program
from roost._launch.progress import Progress, State
from roost._launch.restarts import BugDetector
from roost._launch.run_folder import FORMAT, EventLog, RunFolder
from roost._launch.settings import JobSettings
from roost._launch.supervisors import CHECKS_PER_SILENCE_TIMEOUT, JobActor
from roost.actor import Channel, this_proc
from roost.actor._runtime import process
from roost.actor._shutdown import shut_down
from roost.config import configure

_TICK_SECONDS = 0.1
# Word of the end can overtake word of what caused it.
_WAIT_FOR_CAUSE_SECONDS = 0.5


class JobFailed(Exception):
    """The job stopped without finishing. The message begins with the first cause."""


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
    *,
    recorded: Mapping[str, Any],
    total_steps: int | None = None,
    prepare: Callable[[], None] = lambda: None,
    results: Callable[[], Mapping[str, Any]] = dict,
) -> tuple[Summary, Mapping[str, Any]]:
    """Claims the folder and runs the job. No process of it is left when this returns or raises.

    `prepare` runs once the folder is claimed. `recorded` and `results` go into the log's first and
    last events.
    """
    log = folder.claim()
    try:
        run_id = new_run_id()
        resolved = {**asdict(settings), "out": str(folder.path), **recorded}
        log.write("run_started", format=FORMAT, run_id=run_id, **resolved)
        prepare()
        summary = _Controller(settings, log, total_steps).run(run_id, program, folder)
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


class _Controller:
    def __init__(self, settings: JobSettings, log: EventLog, total_steps: int | None) -> None:
        self._settings = settings
        self._log = log
        self._drills = settings.drills()
        self._progress = Progress(settings.replicas)
        self._display = open_display(self._progress, total_steps)
        self._bugs = BugDetector()
        self._struck: set[int] = set()  # By a drill, and not yet known to be down.
        self._halt: tuple[float, str] | None = None
        self._first_finish: float | None = None
        self._finished_at: dict[int, int] = {}  # The last step of each replica that has finished.
        self._faults_survived = 0
        self._last_check = time.monotonic()

    def run(self, run_id: str, program: Program, folder: RunFolder) -> Summary:
        began = time.monotonic()
        try:
            configure(enable_log_forwarding=False)  # Trainers write to the terminal, or to logs.
            port, inbox = Channel[Event].open()
            port.return_undeliverable = False
            agent = process().agent
            assert agent is not None
            self._handle(Started("host", socket.gethostname(), agent.pid))
            view_store = folder.work / "views"
            view_store.mkdir()
            plan = Plan(run_id, self._settings, program, view_store, folder.logs, port)
            job = this_proc().spawn("job", JobActor, plan)
            job.start.broadcast(job)
            while not self._is_over():
                try:
                    event = inbox.recv().get(_TICK_SECONDS)
                except TimeoutError:
                    event = None
                self._check_host()
                if event is not None:
                    self._handle(event)
                self._prompt_supervisor(job)
                self._run_drills(job)
                self._display.refresh()
        finally:
            self._display.close()
        progress = self._progress
        loss = None if progress.last is None else progress.last.loss
        seconds = time.monotonic() - began
        return Summary(progress.step, loss, seconds, progress.faults, progress.seconds_lost)

    def _check_host(self) -> None:
        if process().core.orphaned:
            fault = Fault("host", None, "crash", "its host agent was lost", socket.gethostname())
            self._log.write("fault", **_fields_of(fault))
            raise _failure(fault, "every process of the job has ended with that")

    def _handle(self, event: Event) -> None:
        match event:
            case Started():
                self._on_started(event)
            case Joined():
                self._on_joined(event)
            case Committed():
                for step in self._progress.on_committed(event, time.monotonic()):
                    self._on_step(step)
            case Fault():
                self._on_fault(event)
            case Retired():
                self._on_retired(event)
            case Halted():
                self._halt = self._halt or (time.monotonic(), event.reason)

    def _on_started(self, started: Started) -> None:
        place = {}
        if started.replica is not None:
            place = {"replica": started.replica, "rank": 0}
            self._progress.on_trainer_started(started.replica)
        self._log.write(
            "proc_started", role=started.role, host=started.host, pid=started.pid, **place
        )

    def _on_joined(self, joined: Joined) -> None:
        if not joined.donors:
            self._warn_if_a_loss_doubles_the_step(joined.shares)
        if self._progress.on_joined(joined):
            self._log.write(
                "healed",
                replica=joined.replica,
                step=joined.step,
                bytes=joined.bytes,
                donors=joined.donors,
            )
            self._display.note(
                f"healed: replica {joined.replica} got step {joined.step} from replica "
                f"{joined.donors[0]} ({joined.bytes / 1e6:.1f} MB)",
                "green",
            )

    def _warn_if_a_loss_doubles_the_step(self, shares: int) -> None:
        replicas = self._settings.replicas
        # With two replicas, no number of shares helps.
        if replicas > 2 and math.ceil(shares / (replicas - 1)) >= 2 * math.ceil(shares / replicas):
            self._display.note(
                f"warning: with {shares} shares on {replicas} replicas, a step takes twice as long "
                "while one is down; more shares would soften that",
                "yellow",
            )

    def _on_step(self, step: Committed) -> None:
        self._log.write(
            "step",
            step=step.step,
            loss=step.loss,
            replicas=step.replicas,
            shares=list(step.shares),
            weight=step.weight,
            skipped=step.skipped,
        )
        if step.skipped:
            self._display.note(
                f"step {step.step} was skipped: its gradient is not finite", "yellow"
            )

    def _on_fault(self, fault: Fault) -> None:
        if fault.kind in ("state_lost", "too_few_replicas"):  # Not a cause, but the consequence.
            self._handle(Halted(fault.cause))
            return
        self._progress.on_fault(fault)
        if fault.replica is not None:
            self._struck.discard(fault.replica)
        self._log.write("fault", **_fields_of(fault))
        self._display.note(f"fault: {fault.victim}: {fault.cause.splitlines()[-1]}", "red")
        if fault.origin is not None:
            self._display.note(f"       {fault.origin}; the traceback is in events.jsonl", "red")
        # A replica that cannot start is no reason to stop others that are training.
        if fault.position is None and self._progress.step > 0:
            return
        if (first := self._bugs.earlier_twin(fault, time.monotonic())) is not None:
            raise _failure(first, "the same exception came back, so a restart cannot cure it")

    def _on_retired(self, retired: Retired) -> None:
        self._progress.on_retired(retired)
        if retired.how == "finished":
            self._first_finish = self._first_finish or time.monotonic()
            self._finished_at[retired.replica] = retired.completed
        if retired.how != "abandoned":
            return
        self._display.note(
            f"replica {retired.replica} fails at every start, and is given up", "red"
        )
        left = self._settings.replicas - len(self._progress.replicas_in(State.ABANDONED))
        if left < self._settings.min_replicas:
            self._handle(Halted("fewer replicas are left than --min-replicas"))

    def _prompt_supervisor(self, job: JobActor) -> None:
        if self._progress.faults > self._faults_survived and not self._progress.unsurvived:
            self._faults_survived = self._progress.faults
            job.recovered.broadcast()
        interval = max(self._settings.silence_timeout, 1) / CHECKS_PER_SILENCE_TIMEOUT
        if time.monotonic() - self._last_check >= interval:
            self._last_check = time.monotonic()
            job.check_lighthouse.broadcast()

    def _run_drills(self, job: JobActor) -> None:
        for drill in self._drills:
            holders = set(self._progress.replicas_in(State.TRAINING)) - self._struck
            strike = drill.strike_if_due(time.monotonic(), self._progress.step, holders)
            if strike is not None and self._first_finish is None:
                job.strike.broadcast(strike)
                if strike.replica is not None:
                    self._struck.add(strike.replica)

    def _is_over(self) -> bool:
        """Raises if it is over without success."""
        progress, now = self._progress, time.monotonic()
        first_cause = next(iter(progress.unsurvived), None)
        if self._first_finish is None and not progress.active():
            self._handle(Halted("every replica has ended, and none finished"))
        if self._halt is not None:
            if now - self._halt[0] > _WAIT_FOR_CAUSE_SECONDS:
                raise _failure(first_cause, self._halt[1])
            return False
        if self._first_finish is None:
            return False
        for replica, step in self._finished_at.items():
            if step < max(progress.step, *self._finished_at.values()):
                raise JobFailed(
                    f"The job stopped: replica {replica} ended at step {step} and others went on. "
                    "All must leave the loop at the same step."
                )
        waited = now - self._first_finish > self._settings.silence_timeout
        if progress.step < max(self._finished_at.values()) and not waited:
            return False

        # Those with the last step may have work left. The others came too late, or are stuck.
        if any(not waited or progress.reached[r] == progress.step for r in progress.active()):
            return False
        for fault in progress.unsurvived:
            if fault.kind == "exception" and fault.came_after(progress.step):
                raise _failure(fault, "it came after the last step, so no restart could redo it")
        return True


def _fields_of(fault: Fault) -> dict[str, Any]:
    fields = asdict(fault)
    if (position := fields.pop("position")) is not None:
        fields.update(step=position["step"], share=position["share"])
    return {key: value for key, value in fields.items() if value is not None}


def _failure(first_cause: Fault | None, consequence: str) -> JobFailed:
    if first_cause is None:
        return JobFailed(f"The job stopped: {consequence}.")
    place = [f"host {first_cause.host}"]
    if first_cause.role == "trainer":
        place.append("rank 0")
    fields = _fields_of(first_cause)
    place += [f"{name} {fields[name]}" for name in ("step", "share") if name in fields]
    return JobFailed(
        f"The first cause was in {first_cause.victim} ({', '.join(place)}):\n"
        f"{first_cause.cause}\nThe job stopped: {consequence}."
    )
