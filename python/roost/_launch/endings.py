"""When a job is over, and what the user is then told. No I/O."""

from __future__ import annotations

import shlex
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from roost._core import Cause, ReplicaOutcome
from roost._run.events import Fault, Retired
from roost._run.progress import Progress, State
from roost._run.settings import JobSettings

# Word of the end can overtake word of what caused it.
_WAIT_FOR_CAUSE_SECONDS = 0.5
_MAX_RESUMES_WITHOUT_GAIN = 3
# Well before the lighthouse ends a job that stands still, which would write no checkpoint.
_MAX_WAIT_FOR_HOSTS_SECONDS = 300
_MAX_PAUSE_SECONDS = 570


@dataclass(frozen=True)
class Summary:
    """Of a job that has finished. These are the fields of the `run_finished` event."""

    steps: int
    loss: float | None
    seconds: float
    faults: int
    seconds_lost: float
    weights_sha256: str | None = None

    def __str__(self) -> str:
        loss = "" if self.loss is None else f", final loss {self.loss:.4f}"
        return (
            f"Finished {self.steps} steps in {self.seconds:.1f} s{loss}.\n"
            f"Faults survived: {self.faults}. Time lost to them: {self.seconds_lost:.1f} s."
        )


class JobFailed(Exception):
    """The job stopped without finishing. The message begins with the first cause."""


class Interrupted(Exception):
    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__(f"interrupted{advice}")
        self.signal = number


class Detached(Exception):
    """The controller leaves a job that goes on. Without a signal, it has lost touch with that."""

    def __init__(self, number: int | None) -> None:
        super().__init__("interrupted" if number else "no host answers")
        self.signal = number


class Ending:
    """Decides from the events when the job is over, and whether it has succeeded."""

    def __init__(
        self, settings: JobSettings, progress: Progress, checkpoint: int | None, folder: Path
    ) -> None:
        self._settings, self._folder = settings, folder
        self._progress = progress
        self._halt: tuple[float, str] | None = None
        self._first_finish: float | None = None
        self._finished_at: dict[int, int] = {}  # The last step of each replica that has finished.
        self._leads_at_end: set[bool | None] = set()
        self._furthest = 0
        self._resumes_without_gain = 0
        self._interrupt: tuple[float, int] | None = None
        self.checkpoint = checkpoint
        self._redone: list[Fault] = []
        self._awaits_checkpoint = False
        self._saved_at: float | None = None
        self._must_wind_down = False
        self._why_given_up: str | None = None
        self._short_since: float | None = None
        self._pause: tuple[int, float] | None = None  # At which step, and since when.

    @property
    def has_begun(self) -> bool:
        return (self._first_finish, self._interrupt) != (None, None)

    @property
    def advice(self) -> str:
        """How to resume, for the end of a message. Without --out a command begins a new run."""
        out = "" if self._settings.out else f" with --out {shlex.quote(str(self._folder))}"
        step = self.checkpoint
        return f"; the same command{out} resumes from step {step}" if step else ""

    @property
    def is_interrupted(self) -> bool:
        return self._interrupt is not None

    def halt(self, reason: str, now: float) -> None:
        self._halt = self._halt or (now, reason)

    def on_interrupt(self, number: int, now: float) -> bool:
        """Whether there is a checkpoint to wait for."""
        self._interrupt = (now, number)
        holders = self._progress.replicas_in(State.TRAINING)
        awaits = bool(
            self._settings.checkpoint_every and self._progress.may_have_trained and holders
        )
        self._awaits_checkpoint = self._must_wind_down = awaits
        self._saved_at = None
        return awaits

    def give_up(self, reason: str, now: float) -> None:
        """Like halt(), but after a checkpoint."""
        if self._interrupt is None:
            self._why_given_up = reason
            self.on_interrupt(signal.SIGTERM, now)

    def on_hosts_ended(self, reason: str, now: float) -> None:
        if self._first_finish is None:
            self.halt(reason + self.advice, now)

    def take_wind_down_request(self) -> bool:
        must, self._must_wind_down = self._must_wind_down, False
        return must

    def on_checkpoint(self, step: int, on_leaving: bool, now: float) -> bool:
        """Whether it is the newest. Of two that are written side by side, either may end first."""
        self.checkpoint = max(step, self.checkpoint or 0)
        if on_leaving and self._interrupt is not None:
            self._saved_at = now
        return step == self.checkpoint

    def on_resumed(self, step: int, now: float, is_past: bool) -> None:
        """Call before the progress goes back. One that is long past halts nothing."""
        if self.checkpoint and not (step or is_past):
            self.halt(f"its replicas cannot find the checkpoint of step {self.checkpoint}", now)
        self.checkpoint = step or self.checkpoint
        self._redone = list(self._progress.unsurvived)
        gained = self._progress.step > self._furthest
        self._furthest = max(self._furthest, self._progress.step)
        self._resumes_without_gain = 0 if gained else self._resumes_without_gain + 1
        if self._resumes_without_gain >= _MAX_RESUMES_WITHOUT_GAIN and not is_past:
            self.halt(f"every replica keeps failing before step {self._furthest + 1}", now)

    def on_retired(self, retired: Retired, now: float) -> None:
        if retired.how is ReplicaOutcome.FINISHED:
            self._first_finish = self._first_finish or now
            self._finished_at[retired.replica] = retired.completed
            self._leads_at_end.add(retired.leads)
        left = len(self._progress.states) - len(self._progress.replicas_in(State.ABANDONED))
        if left < self._settings.min_replicas:
            self.give_up("fewer replicas are left than --min-replicas", now)

    def is_over(self, now: float) -> bool:
        """Raises if it is over without success."""
        progress = self._progress
        if self._first_finish is None:
            self._check_hosts(now)
            self._check_pause(now)
            self._check_interrupt(now)
            if not progress.active():
                self.halt("every replica has ended, and none finished", now)
        if self._halt is not None:
            if now - self._halt[0] <= _WAIT_FOR_CAUSE_SECONDS:
                return False
            if not progress.active() and progress.replicas_in(State.LEFT):
                raise self._interruption(signal.SIGTERM)
            raise failure(next(iter(progress.unsurvived), None), self._halt[1])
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
        placed = set(progress.active()) - set(progress.replicas_in(State.WAITING))
        if any(not waited or progress.reached[r] == progress.step for r in placed):
            if waited and self._interrupt is not None and self._why_given_up is None:
                return now - self._interrupt[0] > self._settings.silence_timeout
            return False
        for fault in progress.unsurvived:
            is_redone = any(fault is each for each in self._redone)
            if (
                fault.kind in (Cause.EXCEPTION, Cause.GPU)
                and fault.came_after(progress.step)
                and not is_redone
            ):
                raise failure(fault, "it came after the last step, so no restart could redo it")
        if self._leads_at_end == {False}:
            raise failure(
                next(iter(progress.unsurvived), None),
                "its leader was lost after the last step, so the code under step.leader may not "
                f"have run; replica.once would have run it elsewhere{self.advice}",
            )
        return True

    def _check_interrupt(self, now: float) -> None:
        if self._interrupt is None:
            return
        since, number = self._interrupt
        gave_up = self._halt is not None and now - self._halt[0] > _WAIT_FOR_CAUSE_SECONDS
        is_hopeless = self._progress.active() == self._progress.replicas_in(State.WAITING) != []
        is_done = not self._awaits_checkpoint or self._is_last_checkpoint_written(since, now)
        if is_done or gave_up or is_hopeless or now - since > self._settings.hang_timeout:
            raise self._interruption(number)

    def _is_last_checkpoint_written(self, since: float, now: float) -> bool:
        """Replicas that hear of an interrupt late take another step, and write another one.

        That takes about as long as the first did, so one that needs much longer is stuck.
        """
        if self._saved_at is None:
            return False
        patience = 2 * (self._saved_at - since) + self._settings.silence_timeout
        return not self._progress.replicas_in(State.TRAINING) or now - self._saved_at > patience

    def _interruption(self, number: int) -> Exception:
        if self._why_given_up is None:
            return Interrupted(number, self.advice)
        first = next(iter(self._progress.unsurvived), None)
        return failure(first, self._why_given_up + self.advice)

    def _check_pause(self, now: float) -> None:
        step, holders = self._progress.step, self._progress.replicas_in(State.TRAINING)
        if not 0 < len(holders) < self._settings.min_replicas:
            self._pause = None
        elif self._pause is None or self._pause[0] != step:
            self._pause = step, now
        elif now - self._pause[1] > _MAX_PAUSE_SECONDS:
            reason = f"for {_MAX_PAUSE_SECONDS} s there were fewer replicas than --min-replicas"
            self.give_up(reason, now)

    def _check_hosts(self, now: float) -> None:
        settings, waiting = self._settings, len(self._progress.replicas_in(State.WAITING))
        placed = len(self._progress.active()) - waiting
        if not waiting or placed >= settings.min_replicas:
            self._short_since = None
            return
        self._short_since = self._short_since or now
        is_queued = not placed and settings.on != "local"
        patience = min(settings.hang_timeout, _MAX_WAIT_FOR_HOSTS_SECONDS)
        patience = settings.start_timeout if is_queued else patience
        if now - self._short_since > patience:
            self.give_up(f"for {patience:g} s there were hosts for fewer than --min-replicas", now)


def fields_of(fault: Fault) -> dict[str, Any]:
    fields = asdict(fault)
    fields["kind"] = fault.kind.name.lower()
    if (position := fields.pop("position")) is not None:
        fields.update(step=position["step"], share=position["share"])
    return {key: value for key, value in fields.items() if value is not None}


def result_missing(cause: object, folder: Path) -> JobFailed:
    return JobFailed(
        f"The job took its last step, but its result is not in the run folder: {cause}.\n"
        f"The same command with --out {shlex.quote(str(folder))} resumes from the last checkpoint."
    )


def failure(first_cause: Fault | None, consequence: str) -> JobFailed:
    if first_cause is None:
        return JobFailed(f"The job stopped: {consequence}.")
    fields = fields_of(first_cause)
    place = [f"{key} {fields[key]}" for key in ("host", "rank", "step", "share") if key in fields]
    cause = "\n".join(filter(None, [first_cause.cause, first_cause.stack]))
    return JobFailed(
        f"The first cause was in {first_cause.victim} ({', '.join(place)}):\n"
        f"{cause}\nThe job stopped: {consequence}."
    )
