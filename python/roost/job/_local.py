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
import time
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roost import _core
from roost._common.procfs import status_of
from roost._common.tokens import read_token, write_token
from roost.actor import this_host
from roost.actor._workers import Host
from roost.job._hosts import HostsJob, JobError, Roll
from roost.job._trait import JobState, JobTrait

_END_SECONDS = 40


class LocalJob(JobTrait):
    """Each name stands for `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        if isinstance(hosts, str):
            raise TypeError(f"hosts takes a list of names: [{hosts!r}]")
        self._names = tuple(hosts)

    def can_run(self, spec: JobTrait) -> bool:
        return False  # Its hosts end with the program.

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
    """Tells it from a later process with its pid, also on another machine."""
    address: str

    def lives(self) -> bool:
        return self.birth is not None and _birth_of(self.pid) == self.birth

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if self.lives():
                os.kill(self.pid, signal.SIGINT)
            deadline = time.monotonic() + _END_SECONDS
            while self.lives() and time.monotonic() < deadline:
                time.sleep(0.005)
            if self.lives():
                os.kill(self.pid, signal.SIGKILL)
            if _birth_of(self.pid, even_if_ended=True) == self.birth:
                os.waitpid(self.pid, os.WNOHANG)


def _birth_of(pid: int, even_if_ended: bool = False) -> str | None:
    if (status := status_of(pid)) is None or (status.state == "Z" and not even_if_ended):
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {status.birth}"


class ProcessJob(HostsJob):
    """Workers on this machine, which behave like those of a cluster and outlive the program."""

    _poll_seconds = 0.05

    def __init__(
        self, meshes: Mapping[str, int] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__({"hosts": 1} if meshes is None else meshes, start_timeout=120)
        self._env = dict(env or {})
        self._folder = Path(tempfile.gettempdir(), "roost-JOB")
        self._workers: list[_Worker] = []

    def describe(self) -> str:
        return "\n".join(shlex.join(self._command(n, "ipc://@NAME")) for n in range(self._size))

    def _spec(self) -> Hashable:
        return tuple(sorted(self._env.items()))

    def _command(self, slot: int, address: str) -> list[str]:
        return self._host_command(
            sys.executable,
            *("--bind", address),
            *("--token-file", str(self._folder / "token")),
            *("--address-file", str(self._folder / f"{slot}.address")),
        )

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a ProcessJob has no batch mode")
        self._folder = Path(tempfile.mkdtemp(prefix="roost-job-"))
        self._workers = []
        try:
            write_token(self._folder / "token")
            for slot in range(self._size):
                self._workers.append(self._start(slot))
        except BaseException:
            self._kill()
            raise

    def _start(self, slot: int) -> _Worker:
        address = f"ipc://@roost-{_core.random_id():016x}"
        (self._folder / f"{slot}.address").unlink(missing_ok=True)
        with (self._folder / f"{slot}.log").open("ab") as log, warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # It is meant to go on running.
            pid = subprocess.Popen(
                self._command(slot, address),
                env={**os.environ, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).pid
        return _Worker(pid, _birth_of(pid), address)

    def _token(self) -> bytes:
        return read_token(self._folder / "token")

    def _roll(self) -> Roll:
        hosts: list[Host | None] = []
        for slot, worker in enumerate(self._workers):
            is_up = (self._folder / f"{slot}.address").exists()
            if not worker.lives() and not (is_up and self._terms.once):
                raise JobError(f"worker {slot} has ended. {self._last_words(slot)}".strip())
            hosts.append(Host(worker.address, str(slot)) if is_up and worker.lives() else None)
        if not any(worker.lives() for worker in self._workers):
            raise JobError("its workers have ended")
        return Roll(hosts)

    def _last_words(self, slot: int) -> str:
        with contextlib.suppress(OSError):
            return (self._folder / f"{slot}.log").read_text(errors="replace")[-2000:]
        return ""

    def _kill(self) -> None:
        for worker in self._workers:
            worker.end()
        shutil.rmtree(self._folder, ignore_errors=True)
