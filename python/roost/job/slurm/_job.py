"""Describes a SLURM job, and submits it or starts its hosts in the user's own allocation."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from roost import _core
from roost._common.options import InputError
from roost._common.tokens import write_token
from roost._run.host_settings import HostSettings
from roost.job._base import DEFAULT_CACHE, JobState
from roost.job._errors import JobError, polling
from roost.job._hosts import HostsJob, LaunchOptions
from roost.job.slurm._allocation import SlurmAllocation
from roost.job.slurm._commands import Slurm, own_allocation
from roost.job.slurm._folder import JobFolder, Plan
from roost.job.slurm._options import SbatchOptions
from roost.job.slurm._sbatch import Sbatch
from roost.job.slurm._step import srun
from roost.job.slurm._supervisor import FOLDER_VARIABLE, PROGRAM

_FOLDER_PREFIX = ".roost-slurm-"
_SUPERVISOR_START_SECONDS = 120


class SlurmJob(HostsJob):
    """One host on each node of a SLURM job that it submits, or of the allocation that it runs in.

    The arguments that are not listed here are the options of sbatch that have the same names.

    Args:
        meshes: the number of nodes for each name.
        python_exe: the nodes' Python, which must have Roost. By default it is this one.
        slurm_args: options for sbatch, which win over all others.
        monarch_port: where each host listens. By default it takes any port that is free.
        time_limit: sbatch's `--time`.
        log_dir: the folder for SLURM's output. By default it is `.roost/logs`.
        job_start_timeout: the seconds for which `state` waits. By default there is no limit.
        out_of_cluster: has no effect, since no host has to reach the controller.
        attach_to: has no effect, for the same reason.
    """

    _has_batch_mode = True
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
            if value is not None and not own.conflicts_with(f"--{name}")
        ]
        words += ["--exclusive"] if exclusive and not own.conflicts_with("--exclusive") else []
        self._options = SbatchOptions([*words, *own.words])
        self._python = sys.executable if python_exe is None else os.fspath(python_exe)
        self._port = monarch_port
        self._directory = Path.cwd()
        self._home = self._directory / ".roost"
        """Where the job's folder is made."""
        self._logs = self._home / "logs" if log_dir is None else Path(log_dir).absolute()

    def add_mesh(self, name: str, num_nodes: int) -> None:
        """Adds a mesh of that many nodes, before the job is launched."""
        self._add_mesh(name, num_nodes)

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_CACHE) -> JobState:
        """Works like `JobTrait.state`. Inside an allocation, the default cache is its own."""
        # Allocations that share a folder must not take or kill each other's hosts.
        if cached_path == DEFAULT_CACHE and (job := own_allocation()) is not None:
            cached_path = DEFAULT_CACHE.replace(".pkl", f"-{job}.pkl")
        return super().state(cached_path)

    def describe(self) -> str:
        """Returns the sbatch command, the batch script, and the srun command for the hosts."""
        folder = JobFolder(self._home / f"{_FOLDER_PREFIX}JOB")
        hosts = shlex.join([*srun(folder.step_name, self._size), *self._plan(folder).host_command])
        if (job := own_allocation()) is not None:
            return f"# Nothing is submitted. In SLURM job {job}:\n{hosts}"
        return f"{self._sbatch(folder).describe()}\n# That starts the hosts:\n{hosts}"

    def _spec(self) -> Hashable:
        return self._python, self._port, self._options.words

    def _create(self, client_script: str | None) -> None:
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
                self._start_inside(job, folder)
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
            is_users_job=own_allocation() is not None,
            has_launcher=self._has_launcher,
            on_requeue=list(self._launch_options.on_requeue),
            client=[] if script is None else [self._python, str(script)],
        )

    @property
    def _has_launcher(self) -> bool:
        return self._launch_options != LaunchOptions()

    def _sbatch(self, folder: JobFolder) -> Sbatch:
        return Sbatch(folder, self._size, self._options, self._python, self._directory, self._logs)

    def _submit(self, folder: JobFolder) -> None:
        job, cluster = (sbatch := self._sbatch(folder)).submit_main()
        slurm = Slurm(cluster, in_command=folder.path.name)
        self._allocation = SlurmAllocation(slurm, job, sbatch, sbatch.log_file(job))

    def _start_inside(self, job: int, folder: JobFolder) -> None:
        try:
            status = self._retry_while_busy(lambda: Slurm().status(job))
        except ConnectionError as error:
            raise JobError(str(error)) from None
        if status.state != "RUNNING":
            raise JobError(f"SLURM_JOB_ID is set, but {status}; unset it to submit a new job")
        if len(status.nodes) < self._size:
            raise JobError(
                f"{self._size} hosts need as many nodes, and SLURM job {job} has "
                f"{len(status.nodes)}; allocate more, or unset SLURM_JOB_ID to submit a new job"
            )
        log, slurm = self._logs / f"slurm-{job}-hosts.out", Slurm(in_command=status.command)
        self._allocation = SlurmAllocation(slurm, job, self._sbatch(folder), log)
        with log.open("ab") as output, warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # It is meant to go on running.
            supervisor = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, folder.path, str(status.restarts)],
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for _ in polling(_SUPERVISOR_START_SECONDS, longest_pause=0.02):
                if supervisor.poll() is not None or folder.records():
                    break
            if self._has_launcher:
                _forward_notices(supervisor)
            del supervisor
        if not folder.records():
            raise JobError(f"the hosts of SLURM job {job} could not be started; see {log}")

    def _adopt(self, job: int) -> bool:
        """In a client script, the hosts are there already."""
        if not (path := os.environ.get(FOLDER_VARIABLE)) or self._has_launcher:
            return False
        folder = JobFolder(Path(path))
        if not folder.token.exists():
            return False
        if list(folder.load_plan().meshes.items()) != list(self._meshes.items()):
            return False
        slurm, sbatch = Slurm(in_command=folder.path.name), self._sbatch(folder)
        self._allocation = SlurmAllocation(slurm, job, sbatch, sbatch.log_file(job))
        return True


def _forward_notices(supervisor: subprocess.Popen[bytes]) -> None:
    """With --signal=B:..., only the batch script gets them, and that has become this process."""
    for number in (signal.SIGUSR1, signal.SIGURG):
        signal.signal(number, lambda *_: supervisor.send_signal(signal.SIGURG))


def job_for(where: HostSettings, hosts: int, folder: Path) -> HostsJob:
    """Makes the job for `--on slurm`."""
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
