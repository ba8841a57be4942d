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

from roost._common.stderr import warn
from roost.job.slurm._commands import Slurm, environment
from roost.job.slurm._folder import JobFolder, Record, is_under_notice, without_notice
from roost.job.slurm._step import STEP_VARIABLES, srun, wrapper
from roost.job.slurm._time_limit import MAX_MARGIN_SECONDS, TimeLimit

PROGRAM = "from roost.job.slurm._supervisor import main; main()"
FOLDER_VARIABLE = "ROOST_SLURM_FOLDER"

_REPEAT_NOTICE_SECONDS = 2
# How long an allocation without hosts waits for the launcher's request for one, or for a requeue.
_REPLACE_SECONDS = 5
_RENEW_SECONDS = 60


class Supervisor:
    def __init__(self, folder: JobFolder, restarts: int, only_host: tuple[int, ...]) -> None:
        """In an extra job, `only_host` has the slot and the generation of its host."""
        self._folder, self._plan, self._slurm = folder, folder.load_plan(), Slurm()
        self._job, self._restarts = int(os.environ["SLURM_JOB_ID"]), restarts
        self._only_host, self._is_main = only_host, not only_host
        self._began = Record("began", restarts, self._job)
        self._steps: dict[Record, subprocess.Popen[bytes]] = {}
        self._controller: subprocess.Popen[bytes] | None = None
        """The client script, or the command for after a requeue."""
        self._has_notice = False
        self._idle_until, self._notice_sent_at = math.inf, -math.inf
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGURG):
            signal.signal(number, self._on_signal)
        self._limit = TimeLimit(self._job, self._plan.margin_seconds)

    def run(self) -> int:
        """Returns the exit status of the job."""
        try:
            self._start_step(self._began, self._only_host)
            self._start_controller()
            self._supervise()
            if self._must_requeue() and (refusal := self._slurm.requeue(self._job)):
                warn(f"cannot queue the job again: {refusal}")
        finally:
            self._folder.add(self._began.as_kind("over"))
            if self._has_steps():
                with contextlib.suppress(ConnectionError):
                    self._slurm.cancel(self._slurm.steps(self._job, self._folder.step_name), "KILL")
        if self._controller is not None:
            status = self._controller.wait()  # Until the time limit at most.
            if self._plan.client:
                if not self._has_notice:  # Otherwise SLURM may start the job again.
                    shutil.rmtree(self._folder.path, ignore_errors=True)
                return status if status >= 0 else 128 - status
        return 0 if self._had_hosts() or not self._folder.token.exists() else 1

    def _supervise(self) -> None:
        overdue_at = math.inf
        while self._folder.token.exists() and (self._has_controller() or not self._plan.client):
            now, records = time.monotonic(), self._records()
            if self._has_notice or self._limit.is_near() or is_under_notice(self._job, records):
                self._give_notice(records)
                # A frozen host must not hold up the requeue.
                overdue_at = min(overdue_at, now + (self._grace or MAX_MARGIN_SECONDS) + 1)
            else:
                self._start_requested_hosts(records)
            if self._has_steps() and now < overdue_at:
                self._idle_until = math.inf
            elif self._idle_until == math.inf:
                self._has_notice |= is_under_notice(self._job, self._records())
                self._idle_until = now + self._idle_timeout()
            if now >= self._idle_until:
                return
            time.sleep(0.1)

    def _idle_timeout(self) -> float:
        if not self._plan.has_launcher or not self._had_hosts():
            return 0
        if not self._has_notice:
            return _REPLACE_SECONDS
        if not self._is_main or not self._is_still_running():
            return 0
        if not self._plan.on_requeue:
            return _RENEW_SECONDS
        # A requeue ends a controller in this allocation, so that one gets to ask for it first.
        return _REPLACE_SECONDS if self._plan.is_users_job or self._has_controller() else 0

    def _must_requeue(self) -> bool:
        if not (self._has_notice and self._plan.on_requeue and self._is_main):
            return False
        # A run that cannot be resumed would otherwise hold nodes for ever.
        has_failed = self._controller is not None and self._controller.poll()
        return not has_failed and self._folder.token.exists() and self._is_still_running()

    def _is_still_running(self) -> bool:
        """Whether the job has been neither cancelled nor requeued."""
        for _ in range(2):  # The signal with which SLURM ends a job also ends a squeue in it.
            with contextlib.suppress(ConnectionError):
                status = self._slurm.status(self._job)
                return (status.state, status.restarts) == ("RUNNING", self._restarts)
        return True

    @property
    def _grace(self) -> float | None:
        margin = self._limit.margin_seconds
        return None if margin is None else 0.8 * margin

    def _on_signal(self, *_: object) -> None:
        self._has_notice = True
        self._idle_until = math.inf  # SLURM may be ending the job, and waits for this process.

    def _give_notice(self, records: list[Record]) -> None:
        """The main job's notice is also for hosts in extra jobs, so that all leave together."""
        self._has_notice = True
        hosts = [each for each in without_notice(records) if self._is_main or each.job == self._job]
        if hosts and time.monotonic() > self._notice_sent_at + _REPEAT_NOTICE_SECONDS:
            self._notice_sent_at = time.monotonic()
            with contextlib.suppress(ConnectionError):
                jobs = self._slurm.statuses(each.job for each in hosts)
                self._slurm.cancel({f"{jobs[h.job].target}.{h.serial}" for h in hosts}, "URG")

    def _start_requested_hosts(self, records: list[Record]) -> None:
        for record in records:
            if record.kind != "start" or record.job != self._job:
                continue
            if record not in self._steps:
                self._start_step(record, (record.slot, record.generation))
            elif self._steps[record].poll() is not None:
                self._folder.rename(record, "failed")

    def _start_step(self, record: Record, only_host: tuple[int, ...]) -> None:
        command = [
            *srun(self._folder.step_name, 1 if only_host else self._plan.size),
            *([f"--nodelist={record.node}"] if record.node else []),
            *wrapper(self._folder, self._restarts, self._job, only_host),
            *self._plan.host_command,
            *([] if self._grace is None else ["--grace", f"{self._grace:g}"]),
        ]
        with (self._folder.path / self._began.name).open("ab") as errors:
            self._steps[record] = subprocess.Popen(
                command,
                env={**environment(), **STEP_VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=errors if record == self._began else sys.stderr,
            )

    def _start_controller(self) -> None:
        is_restart = self._restarts > 0 and not self._plan.is_users_job
        command = self._plan.client or (self._plan.on_requeue if is_restart else [])
        if command and self._is_main:
            variables = {**os.environ, FOLDER_VARIABLE: str(self._folder.path)}
            self._controller = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL)

    def _has_steps(self) -> bool:
        return any(step.poll() is None for step in self._steps.values())

    def _has_controller(self) -> bool:
        return self._controller is not None and self._controller.poll() is None

    def _had_hosts(self) -> bool:
        return any(r.job == self._job and r.kind in ("up", "gone") for r in self._records())

    def _records(self) -> list[Record]:
        return [each for each in self._folder.records() if each.restarts == self._restarts]


def main() -> None:
    """Takes the job's folder, then perhaps the count of restarts, then a slot and a generation."""
    folder, *words = sys.argv[1:]
    restarts, *only_host = map(int, words or [os.environ.get("SLURM_RESTART_COUNT", "0")])
    sys.exit(Supervisor(JobFolder(Path(folder)), restarts, tuple(only_host)).run())
