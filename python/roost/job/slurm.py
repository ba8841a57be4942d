"""Hosts from SLURM. See docs/slurm.md."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

from roost import _core
from roost._common.options import InputError
from roost._common.tokens import read_token, write_token
from roost._run.host_settings import Whereabouts
from roost.actor._workers import Host
from roost.job._hosts import HostsJob, JobError, Roll, Terms
from roost.job._slurm_allocation import Allocation
from roost.job._slurm_commands import Slurm, own_allocation, submit
from roost.job._slurm_folder import JobFolder, Plan
from roost.job._slurm_keeper import FOLDER_VARIABLE, PROGRAM
from roost.job._slurm_options import SbatchOptions, log_file, output_pattern
from roost.job._slurm_task import srun
from roost.job._trait import DEFAULT_CACHE, JobState

__all__ = ["SlurmJob"]

_FOLDER_PREFIX = ".roost-slurm-"
_KEEPER_START_SECONDS = 120
# All that varies is in its arguments, so that neither a shell nor sbatch reads the user's text.
_BATCH_SCRIPT = f"""#!/bin/sh
python=$1
shift
if [ ! -d "$1" ]; then
  printf '%s cannot see %s; work in a folder that all nodes share\\n' "$SLURMD_NODENAME" "$1" >&2
  exit 1
fi
exec "$python" -c '{PROGRAM}' "$@"
"""


class SlurmJob(HostsJob):
    """One host on each node of a job that it submits, or of the allocation that it runs in.

    Args:
        meshes: the number of nodes for each name.
        python_exe: the nodes' Python, which must have Roost. By default this one.
        slurm_args: options for sbatch, which win over all others.
        monarch_port: where each host listens. By default at any port that is free.
        log_dir: for SLURM's output. By default .roost/logs.
        job_start_timeout: seconds for which `state` waits for the hosts. By default for ever.
        out_of_cluster, attach_to: have no effect, since nobody has to reach a controller.
    """

    _poll_seconds = 0.25

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str | os.PathLike[str] | None = None,
        slurm_args: Sequence[str] = (),
        monarch_port: int = 0,
        job_name: str = "roost",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
    ) -> None:
        super().__init__(meshes, job_start_timeout)
        if type(monarch_port) is not int or not 0 <= monarch_port <= 65535:
            raise ValueError(f"monarch_port must be from 0 to 65535, not {monarch_port!r}")
        if attach_to is not None:
            _core.check_address(attach_to)
        own = SbatchOptions(slurm_args)
        named = {
            "job-name": job_name,
            "ntasks-per-node": ntasks_per_node,
            "time": time_limit,
            "partition": partition,
            "gpus-per-node": gpus_per_node,
            "cpus-per-task": cpus_per_task,
            "mem": mem,
            "account": account,
            "qos": qos,
        }
        # sbatch takes the last of two that are alike, but refuses two that are at odds.
        words = [
            f"--{name}={value}"
            for name, value in named.items()
            if value is not None and not own.rules_out(f"--{name}")
        ]
        words += ["--exclusive"] if exclusive and not own.rules_out("--exclusive") else []
        self._options = SbatchOptions([*words, *own.words])
        self._python = sys.executable if python_exe is None else os.fspath(python_exe)
        self._port = monarch_port
        self._directory = Path.cwd()
        self._home = self._directory / ".roost"
        """Where the job's folder is made."""
        self._logs = self._home / "logs" if log_dir is None else Path(log_dir).absolute()
        self._allocation: Allocation | None = None

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("a mesh cannot be added to a job that has been launched")
        self._add_mesh(name, num_nodes)

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_CACHE) -> JobState:
        # Allocations that share a folder must not take or kill each other's hosts.
        if cached_path == DEFAULT_CACHE and (job := own_allocation()) is not None:
            cached_path = DEFAULT_CACHE.replace(".pkl", f"-{job}.pkl")
        return super().state(cached_path)

    def describe(self) -> str:
        folder = JobFolder(self._home / f"{_FOLDER_PREFIX}JOB")
        hosts = shlex.join([*srun(folder.step_name, self._size), *self._plan(folder).host_command])
        if (job := own_allocation()) is not None:
            return f"# Nothing is submitted. In SLURM job {job}:\n{hosts}"
        sbatch = shlex.join(self._sbatch(folder, [f"--nodes={self._size}", *self._options.words]))
        return f"{sbatch}\n\n# batch.sh:\n{_BATCH_SCRIPT}\n# That starts the hosts:\n{hosts}"

    def _spec(self) -> Hashable:
        return self._python, self._port, self._options.words

    def _create(self, client_script: str | None) -> None:
        if not self._meshes:
            raise ValueError("the job has no mesh")
        if client_script is not None and not Path(client_script).is_file():
            raise FileNotFoundError(f"the client script {client_script} is not a file")
        job = own_allocation()
        if job is not None and client_script is None and self._adopt(job):
            return
        try:
            for parent in (self._home, self._logs):
                parent.mkdir(parents=True, exist_ok=True)
            folder = JobFolder(Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=self._home)))
        except OSError as error:
            raise JobError(f"cannot make the folder {error.filename}: {error.strerror}") from None
        self._allocation = None
        try:
            write_token(folder.token)
            folder.save_plan(self._plan(folder, client_script))
            if job is None:
                self._submit(folder)
            else:
                self._borrow(job, folder)
        except BaseException:
            self._kill()
            # A job that sbatch took without saying so finds no folder, and ends.
            shutil.rmtree(folder.path, ignore_errors=True)
            raise

    def _plan(self, folder: JobFolder, client_script: str | None = None) -> Plan:
        flags = "--bind", f"*:{self._port}", "--token-file", str(folder.token)
        script = None if client_script is None else Path(client_script).absolute()
        return Plan(
            meshes=self._meshes,
            host_command=self._host_command(self._python, *flags),
            margin_seconds=self._options.margin_seconds,
            is_borrowed=own_allocation() is not None,
            is_supervised=self._terms != Terms(),
            on_requeue=list(self._terms.on_requeue),
            client=[] if script is None else [self._python, str(script)],
        )

    def _sbatch(self, folder: JobFolder, options: Sequence[str], *arguments: object) -> list[str]:
        return [
            *("sbatch", "--parsable", "--no-kill", "--requeue", "--open-mode=append"),
            *(f"--output={output_pattern(self._logs)}", *options),
            *map(str, (folder.path / "batch.sh", self._python, folder.path, *arguments)),
        ]

    def _submit(self, folder: JobFolder) -> None:
        (folder.path / "batch.sh").write_text(_BATCH_SCRIPT)
        command = self._sbatch(folder, [f"--nodes={self._size}", *self._options.words])
        job, cluster = submit(command, self._directory)
        slurm = Slurm(cluster, mark=folder.path.name)
        self._allocation = Allocation(slurm, job, folder, log_file(self._logs, job))

    def _submit_further(self, generation: int, slot: int, excluded: Collection[str]) -> int:
        options = [*self._options.for_one_of(self._size, excluded), "--no-requeue"]
        options += [f"--clusters={self._launched.cluster}"] if self._launched.cluster else []
        command = self._sbatch(self._launched.folder, options, generation, slot)
        return submit(command, self._directory)[0]

    def _borrow(self, job: int, folder: JobFolder) -> None:
        try:
            status = self._patiently(lambda: Slurm().status(job))
        except ConnectionError as error:
            raise JobError(str(error)) from None
        if status.state != "RUNNING":
            raise JobError(f"SLURM_JOB_ID is set, but {status}; unset it to submit a new job")
        if len(status.nodes) < self._size:
            raise JobError(
                f"{self._size} hosts need as many nodes, and SLURM job {job} has "
                f"{len(status.nodes)}; allocate more, or unset SLURM_JOB_ID to submit a new job"
            )
        log = self._logs / f"slurm-{job}-hosts.out"
        self._allocation = Allocation(Slurm(mark=status.command), job, folder, log)
        with log.open("ab") as output, warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # It is meant to go on running.
            keeper = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, folder.path, str(status.restarts)],
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            deadline = time.monotonic() + _KEEPER_START_SECONDS
            while keeper.poll() is None and not folder.notes() and time.monotonic() < deadline:
                time.sleep(0.02)
            if self._terms != Terms():
                _pass_notices_to(keeper)
            del keeper
        if not folder.notes():
            raise JobError(f"the hosts of SLURM job {job} could not be started; see {log}")

    def _adopt(self, job: int) -> bool:
        """In a client script, the hosts are there already."""
        if not (path := os.environ.get(FOLDER_VARIABLE)) or self._terms != Terms():
            return False
        folder = JobFolder(Path(path))
        if not folder.token.exists():
            return False
        if list(folder.load_plan().meshes.items()) != list(self._meshes.items()):
            return False
        slurm = Slurm(mark=folder.path.name)
        self._allocation = Allocation(slurm, job, folder, log_file(self._logs, job))
        return True

    @property
    def _launched(self) -> Allocation:
        if self._allocation is None:
            raise JobError("the job has not been launched")
        return self._allocation

    def _token(self) -> bytes:
        return read_token(self._launched.folder.token)

    def _roll(self) -> Roll:
        return self._launched.roll(self._submit_further)

    def _replace(self, host: Host, *, avoid: bool) -> None:
        self._launched.replace(host, avoid)
        with contextlib.suppress(ConnectionError, JobError):  # The next roll meets these too.
            self._roll()

    def _renew(self) -> bool:
        return self._launched.renew()

    def _kill(self) -> None:
        if self._allocation is not None:
            self._allocation.kill()


def _pass_notices_to(keeper: subprocess.Popen[bytes]) -> None:
    """With --signal=B:..., only the batch script gets them, and that has become this process."""
    for number in (signal.SIGUSR1, signal.SIGURG):
        signal.signal(number, lambda *_: keeper.send_signal(signal.SIGURG))


def job_for(where: Whereabouts, hosts: int, folder: Path) -> HostsJob:
    """For `--on slurm`."""
    try:
        job = SlurmJob(
            {"hosts": hosts},
            slurm_args=where.sbatch,
            job_name=f"roost-{folder.name}",
            log_dir=folder / "logs",
            job_start_timeout=where.start_timeout,
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    job._home = folder
    return job
