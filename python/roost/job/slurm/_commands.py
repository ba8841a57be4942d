"""Runs SLURM's commands, and reads their output."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roost.job._errors import JobError, SchedulerBusy

_TIMEOUT_SECONDS = 90
_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "State", "RestartCnt", "NodeList", "BatchHost"),
    *("TimeLimit", "TimeLeft", "Reason"),
)
_END_OF_JOB = "|end-of-job"  # A job's command may have several lines.
_JOB = re.compile(
    r"(?ms)^(\d+)\|" + r"([^|\n]*)\|" * (len(_FIELDS) - 1) + f"(.*?){re.escape(_END_OF_JOB)}$"
)
_ENDED = frozenset(
    {
        *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
        *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT", "UNKNOWN"),
    }
)
# Variables that would hide jobs from squeue and scancel, or give a step the shape of its parent.
_MISLEADING = re.compile(
    "SQUEUE_|SCANCEL_|SRUN_CPUS_PER_TASK|SLURM_(NTASKS|NPROCS|NNODES|CPUS_PER|CPU_BIND|MEM_PER|"
    "GPUS|GPU_BIND|TRES_|DISTRIBUTION|HOSTFILE|EXACT|EXCLUSIVE|LABELIO|RESTART_COUNT)"
)


@dataclass(frozen=True)
class Status:
    job: int
    state: str = "UNKNOWN"
    """SLURM forgets a job some minutes after its end."""
    restarts: int = 0
    nodes: tuple[str, ...] = ()
    batch_node: str = ""
    limit_seconds: int | None = None
    seconds_left: int | None = field(default=None, compare=False)
    reason: str = "None"
    command: str = ""
    place_in_array: str = ""

    @property
    def target(self) -> str:
        """Names it to scancel and scontrol. One task's number stands for its whole array."""
        return self.place_in_array or str(self.job)

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_ending(self) -> bool:
        """Whether it is ending, or going back to the queue.

        Its processes have had SIGTERM, but may still run.
        """
        return self.state == "COMPLETING"

    @property
    def has_lost_its_script(self) -> bool:
        """It fails if the node with its batch script is set down, and may run on if that dies."""
        may_have = self.state in ("RUNNING", "FAILED", "NODE_FAIL") and self.batch_node != "n/a"
        return may_have and self.batch_node not in self.nodes

    def __str__(self) -> str:
        reason = "" if self.reason == "None" else f" ({self.reason})"
        if self.has_lost_its_script:
            reason = f", and has lost {self.batch_node}, the node with its batch script"
        return f"SLURM job {self.job} is {self.state}{reason}"


@dataclass(frozen=True)
class Slurm:
    """Where SLURM does not answer, a method raises ConnectionError."""

    cluster: str = ""
    in_command: str = ""
    """A job counts as unknown unless its command has this text. Job numbers are reused, and
    another cluster that shares the files has the same ones."""

    def statuses(self, jobs: Iterable[int]) -> dict[int, Status]:
        found = {job: Status(job) for job in jobs}
        if not found:
            return {}
        layout = "".join(f"{name}:|," for name in _FIELDS) + f"Command:{_END_OF_JOB}"
        listed = f"--jobs={','.join(map(str, found))}"
        text = "\n".join(self._squeue("--all", "--states=all", listed, f"--Format={layout}"))
        for fields in _JOB.findall(text):
            job, array, task, state, restarts, nodes, node, limit, left, reason, command = fields
            if int(job) in found and self.in_command in command:
                found[int(job)] = Status(
                    *(int(job), state, int(restarts), _expand(nodes), node),
                    *(_seconds(limit), _seconds(left), reason, command),
                    f"{array}_{task}" if task.isdecimal() else "",
                )
        return found

    def status(self, job: int) -> Status:
        return self.statuses([job])[job]

    def excluded_nodes(self, job: int) -> tuple[str, ...]:
        lines = self._squeue("--all", "--states=all", f"--jobs={job}", "--format=%x")
        return _expand(lines[-1].strip()) if lines else ()

    def steps(self, job: int, name: str) -> list[str]:
        lines = self._squeue("--steps", f"--jobs={job}", "--format=%i %j")
        return [line.split()[0] for line in lines if line.split()[1:] == [name]]

    def cancel(self, targets: Iterable[int | str], signal: str | None = None) -> None:
        """Takes jobs or steps. One that has ended makes scancel fail, so that is ignored."""
        if names := [str(target) for target in targets]:
            self._run("scancel", *([f"--signal={signal}"] if signal else []), *names)

    def requeue(self, job: int) -> str | None:
        """Returns SLURM's reason if it refuses."""
        if (status := self.status(job)).state == "UNKNOWN":
            return str(status)
        done = self._run("scontrol", "requeue", status.target)
        return _error_text(done) if done.returncode else None

    def _squeue(self, *arguments: str) -> list[str]:
        done = self._run("squeue", "--noheader", *arguments)
        if done.returncode and "Invalid job id" not in done.stderr:
            raise SchedulerBusy(_error_text(done))
        return done.stdout.splitlines()

    def _run(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        return _run(
            [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *arguments]
        )


def submit(command: Sequence[str], folder: Path) -> tuple[int, str]:
    """Returns the job, and its cluster if one was asked for."""
    try:
        done = _run(command, folder)
    except ConnectionError as error:
        raise JobError(str(error)) from None
    # Sites make sbatch print notes of their own.
    accepted = re.findall(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
    if done.returncode or not accepted:
        raise JobError(f"SLURM did not take the job: {_error_text(done)}")
    return int(accepted[-1][0]), accepted[-1][1]


def own_allocation() -> int | None:
    """Returns the job that this process is part of."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return int(job) if job.isdecimal() else None


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _MISLEADING.match(name)}


def _run(command: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SchedulerBusy(f"{command[0]} did not end within {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        # This says nothing of the job, which may be going on.
        if error.filename != command[0]:
            raise ConnectionError(f"cannot run {command[0]}: {error}") from None
        raise ConnectionError(
            f"cannot run {command[0]}: {error.strerror}; use a login node of the cluster, with "
            "SLURM's commands in PATH"
        ) from None


def _error_text(done: subprocess.CompletedProcess[str]) -> str:
    text = "; ".join((done.stderr.strip() or done.stdout.strip()).splitlines())
    return text or f"{done.args[0]} ended with status {done.returncode}"


@functools.lru_cache(maxsize=64)
def _expand(nodes: str) -> tuple[str, ...]:
    if "[" not in nodes:
        return tuple(node for node in nodes.split(",") if node)
    done = _run(["scontrol", "show", "hostnames", nodes])
    if done.returncode:
        raise ConnectionError(_error_text(done))
    return tuple(done.stdout.split())


def _seconds(duration: str) -> int | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)):
        return None  # Such as UNLIMITED.
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
