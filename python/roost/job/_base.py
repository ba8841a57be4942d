"""What all jobs have in common: they are launched once, cached, and found again."""

from __future__ import annotations

import abc
import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from roost._common.private_files import check_own, save_pickle
from roost._common.stderr import warn
from roost._common.unsupported import unsupported
from roost.actor import HostMesh
from roost.job._errors import JobError
from roost.job._format_1 import unpickle

DEFAULT_CACHE = ".roost/job_state.pkl"


class JobState:
    """The hosts of a job. It has one `HostMesh` attribute for each mesh of the job.

    Args:
        hosts: the meshes, by name.
    """

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"the job has no hosts named {name!r}, only {sorted(hosts)}")
        return hosts[name]

    def __repr__(self) -> str:
        return f"JobState({', '.join(f'{name}={mesh}' for name, mesh in self._hosts.items())})"


class JobTrait(abc.ABC):
    """The base class of jobs. A job describes hosts and launches them; they outlive the program.

    To support another scheduler, implement `_create(client_script)`, `_state()`, `can_run(spec)`
    and `_kill()` in a subclass that can be pickled.
    """

    _active = False
    _has_connected = False  # Whether `state` has returned the hosts since the launch.
    _cached: JobTrait | None = None  # The job from the cache whose hosts this one uses.

    @property
    def active(self) -> bool:
        """Whether the job has been launched, and not killed since."""
        return self._active or self._cached is not None

    def apply(self, client_script: str | None = None) -> None:
        """Launches the job, unless that is done, and does not wait for its hosts.

        Args:
            client_script: a Python file for the job to run by itself.
        """
        if not self.active:
            self._create(client_script)
            self._active = True

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_CACHE) -> JobState:
        """Waits for the job's hosts, and connects to them.

        The job is launched first, unless the cache has a live job that was described alike. Any
        other job in the cache is killed.

        Args:
            cached_path: the file that remembers the job between programs, or None for no cache.

        Raises:
            JobError: the hosts cannot be had. The job is then killed, if this call launched it or
                it has never been connected to.
        """
        was_active, entry = self.active, None
        try:
            if cached_path is None:
                self.apply()
            elif not was_active:
                entry = self._reuse_or_launch(Path(cached_path))
            state = (self._cached or self)._state()
        except BaseException as error:
            has_failed = isinstance(error, JobError) and not (self._cached or self)._has_connected
            if has_failed or (self._active and not was_active):
                self.kill()
            raise
        job = self._cached or self
        if cached_path is not None and entry is not None and not job._has_connected:
            _record_connection(Path(cached_path), entry)
        job._has_connected = True
        return state

    def kill(self) -> None:
        """Ends the job, and all that runs on its hosts."""
        if self._cached is not None:
            self._cached.kill()
        elif self._active:
            self._kill()
        self._active, self._has_connected, self._cached = False, False, None

    def dump(self, filename: str | os.PathLike[str]) -> None:
        """Saves the job for `job_load`, in a file that only this user can read. It has no token."""
        save_pickle(Path(filename), self)

    def dumps(self) -> bytes:
        """Returns the job as a pickle for `job_loads`. It has no token."""
        return bytes(cloudpickle.dumps(self))

    @abc.abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Returns whether this job, which was launched, is alive and has what `spec` describes."""

    @abc.abstractmethod
    def _create(self, client_script: str | None) -> None: ...

    @abc.abstractmethod
    def _state(self) -> JobState: ...

    @abc.abstractmethod
    def _kill(self) -> None: ...

    def _reuse_for(self, spec: JobTrait) -> None:  # noqa: B027
        """Takes over those settings of `spec` that `can_run` allows to differ."""

    def _reuse_or_launch(self, cache: Path) -> bytes:
        """Returns what the cache then holds."""
        with _locked(cache):
            if cache.exists():
                cached = job_load(cache)
                if cached.active and cached.can_run(self):
                    cached._reuse_for(self)
                    self._cached = cached
                    return cache.read_bytes()
                try:
                    cached.kill()
                except Exception as error:  # Its scheduler may be out of reach for good.
                    warn(f"could not kill the job that was cached: {error}")
            self.apply()
            self.dump(cache)  # Before the wait, so that a program that dies in it can come back.
            return cache.read_bytes()

    def enable_telemetry(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises NotImplementedError: Roost leaves out Monarch's SQL telemetry."""
        unsupported("SQL telemetry")

    def remote_mount(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises NotImplementedError: Roost leaves out Monarch's mounts."""
        unsupported("mounts")

    gather_mount = remote_mount


def job_load(filename: str | os.PathLike[str] = DEFAULT_CACHE) -> JobTrait:
    """Reads a job that `dump` or `state` has saved.

    Raises:
        PermissionError: the file, which is a pickle, is another user's, or others can write it.
        ValueError: it holds no job that this version can use.
    """
    with Path(filename).open("rb") as file:
        check_own(Path(filename), os.fstat(file.fileno()))
        return _load(file.read(), str(filename))


def job_loads(data: bytes) -> JobTrait:
    """Reads a job from what `dumps` has returned. That is a pickle, so it must be trusted."""
    return _load(data, "the data")


def _load(data: bytes, source: str) -> JobTrait:
    try:
        job = unpickle(data)
    except JobError as error:
        raise ValueError(f"{source} cannot be used: {error}") from None
    except Exception as error:
        raise ValueError(
            f"{source} is damaged, or from another program ({error}). End the job that it "
            "stands for, if that still runs, and remove the file"
        ) from None
    if not isinstance(job, JobTrait):
        raise ValueError(f"{source} holds no job")
    return job


def _record_connection(cache: Path, entry: bytes) -> None:
    with _locked(cache):
        if cache.exists() and cache.read_bytes() == entry:  # Or another job has taken its place.
            cached = job_load(cache)
            cached._has_connected = True
            cached.dump(cache)


@contextlib.contextmanager
def _locked(cache: Path) -> Iterator[None]:
    """Makes two programs that start at once share one job."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    with cache.with_name(cache.name + ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
