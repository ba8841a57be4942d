"""What all jobs have in common: they are launched once, cached, and found again."""

from __future__ import annotations

import abc
import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from roost import _core
from roost._common.private_files import load_pickle, save_pickle
from roost.actor import HostMesh
from roost.actor._left_out import left_out

DEFAULT_CACHE = ".roost/job_state.pkl"


class JobError(_core.RoostError):
    """A job could not be launched, or has ended. The message has the scheduler's own reason."""


class JobState:
    """Has one HostMesh attribute for each name that the job was given."""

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
    """Describes some hosts, and launches them when asked. They outlive the program.

    A subclass supplies `_create`, `_state`, `can_run` and `_kill`, and must be picklable.
    """

    _active = False
    _has_served = False  # Whether `state` has given its hosts since the launch.
    _stand_in: JobTrait | None = None  # The cached job that serves in place of this one.

    @property
    def active(self) -> bool:
        """Whether it has been launched, and not killed since."""
        return self._active or self._stand_in is not None

    def apply(self, client_script: str | None = None) -> None:
        """Launches the job, unless that is done. With a script, the job runs that by itself."""
        if not self.active:
            self._create(client_script)
            self._active = True

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_CACHE) -> JobState:
        """Connects to the job's hosts, and launches them unless the cache has a job that will do.

        A cached job that will not do is killed. One that this call launches in vain is too, and
        so is one that fails before it has ever given its hosts.
        """
        was_active, entry = self.active, None
        try:
            if cached_path is None:
                self.apply()
            elif not was_active:
                entry = self._reuse_or_launch(Path(cached_path))
            state = (self._stand_in or self)._state()
        except BaseException as error:
            has_failed = isinstance(error, JobError) and not (self._stand_in or self)._has_served
            if has_failed or (self._active and not was_active):
                self.kill()
            raise
        job = self._stand_in or self
        if cached_path is not None and entry is not None and not job._has_served:
            _mark_as_served(Path(cached_path), entry)
        job._has_served = True
        return state

    def kill(self) -> None:
        """Ends the job, and all that runs on its hosts."""
        if self._stand_in is not None:
            self._stand_in.kill()
        elif self._active:
            self._kill()
        self._active, self._has_served, self._stand_in = False, False, None

    def dump(self, filename: str | os.PathLike[str]) -> None:
        save_pickle(Path(filename), self)

    def dumps(self) -> bytes:
        pickled: bytes = cloudpickle.dumps(self)
        return pickled

    @abc.abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Whether this job, which was launched, is alive and gives what `spec` describes."""

    @abc.abstractmethod
    def _create(self, client_script: str | None) -> None: ...

    @abc.abstractmethod
    def _state(self) -> JobState: ...

    @abc.abstractmethod
    def _kill(self) -> None: ...

    def _stand_in_for(self, spec: JobTrait) -> None:  # noqa: B027
        """Takes over what `spec` may have of its own, though this job can run it."""

    def _reuse_or_launch(self, cache: Path) -> bytes:
        """Returns what the cache then holds."""
        with _locked(cache):
            if cache.exists():
                cached = job_load(cache)
                if cached.active and cached.can_run(self):
                    cached._stand_in_for(self)
                    self._stand_in = cached
                    return cache.read_bytes()
                _retire(cached)
            self.apply()
            self.dump(cache)  # Before the wait, so that a program that dies in it can come back.
            return cache.read_bytes()

    def enable_telemetry(self, *args: Any, **kwargs: Any) -> NoReturn:
        left_out("SQL telemetry")

    def remote_mount(self, *args: Any, **kwargs: Any) -> NoReturn:
        left_out("mounts")

    gather_mount = remote_mount


def job_load(filename: str | os.PathLike[str] = DEFAULT_CACHE) -> JobTrait:
    """Reads what `dump` or `state` wrote. The file is a pickle, so it must be the user's own."""
    return _checked(load_pickle(Path(filename)), str(filename))


def job_loads(data: bytes) -> JobTrait:
    return _checked(cloudpickle.loads(data), "the data")


def _checked(job: object, source: str) -> JobTrait:
    if not isinstance(job, JobTrait):
        raise ValueError(f"{source} holds no job")
    return job


def _mark_as_served(cache: Path, entry: bytes) -> None:
    with _locked(cache):
        if cache.exists() and cache.read_bytes() == entry:  # Or another job has taken its place.
            cached = job_load(cache)
            cached._has_served = True
            cached.dump(cache)


def _retire(cached: JobTrait) -> None:
    try:
        cached.kill()
    except Exception as error:  # Its scheduler may be out of reach for good.
        print(f"roost: could not kill the job that was cached: {error}", file=sys.stderr)


@contextlib.contextmanager
def _locked(cache: Path) -> Iterator[None]:
    """So that two programs that start at once get one job."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    with cache.with_name(cache.name + ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
