"""Jobs that need no scheduler."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roost import _core
from roost._common.procfs import status_of
from roost._common.tokens import read_token, write_token
from roost.actor import this_host
from roost.actor._workers import Host
from roost.job._allocation import Allocation, Listing, only_instance
from roost.job._base import JobState, JobTrait
from roost.job._errors import JobError, polling
from roost.job._hosts import HostsJob

_END_SECONDS = 40


class LocalJob(JobTrait):
    """A job on this machine, in which each mesh is `this_host()`.

    Args:
        hosts: the names of the meshes.
    """

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        if isinstance(hosts, str):
            raise TypeError(f"hosts takes a list of names: [{hosts!r}]")
        self._names = tuple(hosts)

    def can_run(self, spec: JobTrait) -> bool:
        """Returns False, since these hosts end with their program."""
        return False

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            self.process = subprocess.Popen(
                [sys.executable, client_script], stdin=subprocess.DEVNULL, start_new_session=True
            )

    def _state(self) -> JobState:
        return JobState(dict.fromkeys(self._names, this_host()))

    def _kill(self) -> None:
        if (process := vars(self).pop("process", None)) is not None:
            process.kill()
            process.wait()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "process"}


@dataclass(frozen=True)
class _Worker:
    pid: int
    birth: str | None
    """Distinguishes it from a later process with its pid, also on another machine."""
    address: str

    def is_running(self) -> bool:
        return self.birth is not None and _birth_of(self.pid) == self.birth

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if self.is_running():
                os.kill(self.pid, signal.SIGINT)
            if all(self.is_running() for _ in polling(_END_SECONDS, longest_pause=0.005)):
                os.kill(self.pid, signal.SIGKILL)
            if _birth_of(self.pid, even_if_ended=True) == self.birth:
                os.waitpid(self.pid, os.WNOHANG)


def _birth_of(pid: int, even_if_ended: bool = False) -> str | None:
    if (status := status_of(pid)) is None or (status.state == "Z" and not even_if_ended):
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {status.birth}"


class ProcessJob(HostsJob):
    """`roost host` processes on this machine, which behave like a cluster and outlive the program.

    Args:
        meshes: the number of hosts for each name. By default there is one, named `hosts`.
        env: further environment variables for the hosts.
    """

    _poll_seconds = 0.05

    def __init__(
        self, meshes: Mapping[str, int] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__({"hosts": 1} if meshes is None else meshes, start_timeout=120)
        self._env = dict(env or {})

    def describe(self) -> str:
        """Returns the command of each host."""
        folder = Path(tempfile.gettempdir(), "roost-JOB")
        commands = (self._command(folder, slot, "ipc://@NAME") for slot in range(self._size))
        return "\n".join(map(shlex.join, commands))

    def _spec(self) -> Hashable:
        return tuple(sorted(self._env.items()))

    def _command(self, folder: Path, slot: int, address: str) -> list[str]:
        return self._host_command(
            sys.executable,
            *("--bind", address),
            *("--token-file", str(folder / "token")),
            *("--address-file", str(folder / f"{slot}.address")),
        )

    def _create(self, client_script: str | None) -> None:
        self._allocation = processes = _Processes(hosts_end_alone=self._launch_options.once)
        try:
            write_token(processes.folder / "token")
            for slot in range(self._size):
                address = f"ipc://@roost-{_core.random_id():016x}"
                processes.add(self._command(processes.folder, slot, address), self._env, address)
        except BaseException:
            processes.release()
            raise


class _Processes(Allocation):
    def __init__(self, hosts_end_alone: bool) -> None:
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="roost-job-"))
        self._hosts_end_alone = hosts_end_alone
        self._workers: list[_Worker] = []

    def add(self, command: list[str], env: Mapping[str, str], address: str) -> None:
        path = self.folder / f"{len(self._workers)}.log"
        with path.open("ab") as log, warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # It is meant to go on running.
            pid = subprocess.Popen(
                command,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).pid
        self._workers.append(_Worker(pid, _birth_of(pid), address))

    def token(self) -> bytes:
        return read_token(self.folder / "token")

    def list_hosts(self) -> Listing:
        slots = []
        for slot, worker in enumerate(self._workers):
            was_up, is_running = (self.folder / f"{slot}.address").exists(), worker.is_running()
            if not is_running and not (was_up and self._hosts_end_alone):
                raise JobError(f"worker {slot} has ended. {self._log_tail(slot)}".strip())
            host = Host(worker.address, str(slot)) if was_up and is_running else None
            slots.append(only_instance(slot, host))
        if not any(worker.is_running() for worker in self._workers):
            raise JobError("its workers have ended")
        return Listing(slots)

    def release(self) -> None:
        for worker in self._workers:
            worker.end()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _log_tail(self, slot: int) -> str:
        with contextlib.suppress(OSError):
            return (self.folder / f"{slot}.log").read_text(errors="replace")[-2000:]
        return ""
