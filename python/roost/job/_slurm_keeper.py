"""Runs in a SLURM allocation: starts its hosts, and gives them notice before the time limit."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from roost.job._slurm_commands import Slurm, environment, warn
from roost.job._slurm_folder import JobFolder, Note, is_under_notice
from roost.job._slurm_task import STEP_VARIABLES, srun, wrapper
from roost.job._slurm_time_limit import MAX_MARGIN_SECONDS, TimeLimit

PROGRAM = "from roost.job._slurm_keeper import main; main()"
FOLDER_VARIABLE = "ROOST_SLURM_FOLDER"

_REPEAT_SECONDS = 2
# How long an allocation without hosts waits for the launcher's request for one, or for a requeue.
_REPLACE_SECONDS = 5
_RENEW_SECONDS = 60


class Keeper:
    def __init__(self, folder: JobFolder, generation: int, slot: int | None) -> None:
        """With a slot, it is in a further job, for that one host."""
        self._folder, self._plan, self._slurm = folder, folder.load_plan(), Slurm()
        self._job, self._generation, self._slot = int(os.environ["SLURM_JOB_ID"]), generation, slot
        self._began = Note("began", generation, self._job)
        self._steps: dict[Note, subprocess.Popen[bytes]] = {}
        self._companion: subprocess.Popen[bytes] | None = None
        """The client script, or the command for after a requeue."""
        self._has_notice = False
        self._idle_until, self._notice_sent_at = math.inf, -math.inf
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGURG):
            signal.signal(number, self._take_notice)
        self._limit = TimeLimit(self._job, self._plan.margin_seconds)

    def run(self) -> int:
        """Returns the exit status of the job."""
        try:
            self._start_step(self._began, self._slot)
            self._start_companion()
            self._keep()
            if self._must_requeue() and (refusal := self._slurm.requeue(self._job)):
                warn(f"cannot queue the job again: {refusal}")
        finally:
            self._folder.add(Note("over", self._generation, self._job))
            if self._has_steps():
                with contextlib.suppress(ConnectionError):
                    self._slurm.cancel(self._slurm.steps(self._job, self._folder.step_name), "KILL")
        if self._companion is not None:
            status = self._companion.wait()  # Until the time limit at most.
            if self._plan.client:
                if not self._has_notice:  # Otherwise SLURM may start the job again.
                    shutil.rmtree(self._folder.path, ignore_errors=True)
                return status if status >= 0 else 128 - status
        return 0 if self._had_hosts() or not self._folder.token.exists() else 1

    def _keep(self) -> None:
        overdue_at = math.inf
        while self._folder.token.exists() and (self._has_companion() or not self._plan.client):
            now, notes = time.monotonic(), self._notes()
            if self._has_notice or self._limit.is_near() or is_under_notice(self._job, notes):
                self._give_notice(notes)
                # A frozen host must not hold up the requeue.
                overdue_at = min(overdue_at, now + (self._grace or MAX_MARGIN_SECONDS) + 1)
            else:
                self._start_again(notes)
            if self._has_steps() and now < overdue_at:
                self._idle_until = math.inf
            elif self._idle_until == math.inf:
                self._has_notice |= is_under_notice(self._job, self._notes())
                self._idle_until = now + self._patience()
            if now >= self._idle_until:
                return
            time.sleep(0.1)

    def _patience(self) -> float:
        if not self._plan.is_supervised or not self._had_hosts():
            return 0
        if not self._has_notice:
            return _REPLACE_SECONDS
        if self._slot is not None or not self._runs_on():
            return 0
        if not self._plan.on_requeue:
            return _RENEW_SECONDS
        # A requeue ends a controller in this allocation, so that one gets to ask for it first.
        return _REPLACE_SECONDS if self._plan.is_borrowed or self._has_companion() else 0

    def _must_requeue(self) -> bool:
        if not (self._has_notice and self._plan.on_requeue and self._slot is None):
            return False
        # A run that cannot be taken up again would otherwise hold nodes for ever.
        has_failed = self._companion is not None and self._companion.poll()
        return not has_failed and self._folder.token.exists() and self._runs_on()

    def _runs_on(self) -> bool:
        """Whether the job has been neither cancelled nor requeued."""
        for _ in range(2):  # The signal with which SLURM ends a job also ends a squeue in it.
            with contextlib.suppress(ConnectionError):
                status = self._slurm.status(self._job)
                return (status.state, status.restarts) == ("RUNNING", self._generation)
        return True

    @property
    def _grace(self) -> float | None:
        margin = self._limit.margin_seconds
        return None if margin is None else 0.8 * margin

    def _take_notice(self, *_: object) -> None:
        self._has_notice = True
        self._idle_until = math.inf  # SLURM may be ending the job, and waits for this process.

    def _give_notice(self, notes: list[Note]) -> None:
        """The first job's notice is also for hosts in further jobs, so that all leave together."""
        self._has_notice = True
        told = {(note.job, note.slot, note.serial) for note in notes if note.kind == "notice"}
        steps = {
            (note.job, note.serial)
            for note in notes
            if note.kind == "up"
            and (note.job, note.slot, note.serial) not in told
            and (self._slot is None or note.job == self._job)
        }
        if steps and time.monotonic() > self._notice_sent_at + _REPEAT_SECONDS:
            self._notice_sent_at = time.monotonic()
            with contextlib.suppress(ConnectionError):
                jobs = self._slurm.statuses(job for job, _ in steps)
                self._slurm.cancel((f"{jobs[job].target}.{step}" for job, step in steps), "URG")

    def _start_again(self, notes: list[Note]) -> None:
        for note in notes:
            if note.kind != "again" or note.job != self._job:
                continue
            if note not in self._steps:
                self._start_step(note, note.slot)
            elif self._steps[note].poll() is not None:
                self._folder.change(note, kind="failed")

    def _start_step(self, note: Note, slot: int | None) -> None:
        hosts = sum(self._plan.meshes.values()) if slot is None else 1
        command = [
            *srun(self._folder.step_name, hosts),
            *([f"--nodelist={note.node}"] if note.node else []),
            *wrapper(self._folder, self._generation, self._job, slot),
            *self._plan.host_command,
            *([] if self._grace is None else ["--grace", f"{self._grace:g}"]),
        ]
        with (self._folder.path / self._began.name).open("ab") as troubles:
            self._steps[note] = subprocess.Popen(
                command,
                env={**environment(), **STEP_VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=troubles if note == self._began else sys.stderr,
            )

    def _start_companion(self) -> None:
        is_restart = self._generation > 0 and not self._plan.is_borrowed
        command = self._plan.client or (self._plan.on_requeue if is_restart else [])
        if command and self._slot is None:
            variables = {**os.environ, FOLDER_VARIABLE: str(self._folder.path)}
            self._companion = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL)

    def _has_steps(self) -> bool:
        return any(step.poll() is None for step in self._steps.values())

    def _has_companion(self) -> bool:
        return self._companion is not None and self._companion.poll() is None

    def _had_hosts(self) -> bool:
        return any(note.job == self._job and note.kind in ("up", "gone") for note in self._notes())

    def _notes(self) -> list[Note]:
        return [note for note in self._folder.notes() if note.generation == self._generation]


def main() -> None:
    """Takes the job's folder, and then may take the generation and a slot."""
    folder, *numbers = sys.argv[1:]
    generation = int(numbers[0] if numbers else os.environ.get("SLURM_RESTART_COUNT", 0))
    slot = int(numbers[1]) if numbers[1:] else None
    sys.exit(Keeper(JobFolder(Path(folder)), generation, slot).run())
