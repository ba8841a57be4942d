"""Jobs whose hosts each run `roost host`: all that a scheduler has to supply."""

from __future__ import annotations

import abc
import itertools
import keyword
import math
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from roost import _core
from roost.actor import HostMesh, SupervisionError
from roost.actor._runtime import started_process
from roost.actor._waiting import block
from roost.actor._workers import Host, check_editions, mesh_of, reach
from roost.job._trait import JobError as JobError
from roost.job._trait import JobState, JobTrait

MAX_HOSTS = 1 << 16

_T = TypeVar("_T")

_BUSY_SECONDS = 600
_QUIET_SECONDS = 10
# For hosts that end with their controller, in case that never comes.
_FIRST_CONTACT_SECONDS = 600

_given_out: weakref.WeakKeyDictionary[HostsJob, list[HostMesh]] = weakref.WeakKeyDictionary()


class Busy(ConnectionError):
    """A scheduler that is there cannot answer for now."""


@dataclass(frozen=True)
class Roll:
    """What a scheduler says of a job right now."""

    hosts: Sequence[Host | None]
    """One for each host that was asked for, in the order of the meshes. None while it is not up."""
    reason: str = ""
    """Why some are not, in the scheduler's words."""


@dataclass(frozen=True)
class Terms:
    """What `roost train` and `roost run` ask of a job beyond its description."""

    once: bool = False
    """Each host ends with its last proc, and the job with its last host."""
    on_requeue: Sequence[str] = ()
    """A command to run beside the hosts each time the scheduler starts the job again."""


class HostsJob(JobTrait):
    """Its methods may block on the scheduler, but never for ever. One thread calls at a time."""

    _terms = Terms()
    _poll_seconds = 1.0
    """The longest pause between two calls of `_roll` while hosts are awaited."""

    def __init__(self, meshes: Mapping[str, int], start_timeout: float | None) -> None:
        if start_timeout is not None and not start_timeout > 0:
            raise ValueError(f"the timeout must be above 0 seconds, or None, not {start_timeout}")
        if not isinstance(meshes, Mapping):
            raise TypeError(f"meshes takes names and counts, like {{'hosts': 4}}, not {meshes!r}")
        self._start_timeout = start_timeout
        self._meshes: dict[str, int] = {}
        for name, count in meshes.items():
            self._add_mesh(name, count)

    @abc.abstractmethod
    def describe(self) -> str:
        """What would be submitted. It has no secret, and asks nothing of the scheduler."""

    @abc.abstractmethod
    def _spec(self) -> Hashable:
        """Equal for two jobs of this class if one can stand in for the other."""

    @abc.abstractmethod
    def _token(self) -> bytes:
        """Of a job that was launched. It is kept in a file or a Secret, not in this object."""

    @abc.abstractmethod
    def _roll(self) -> Roll:
        """Raises JobError if the job has ended, or can never start.

        A scheduler that does not answer is a ConnectionError, and is asked again.
        """

    def _replace(self, host: Host, *, avoid: bool) -> None:
        """Asks for a host in place of one that is lost or leaving, and does not wait for it.

        With `avoid` its machine keeps failing, so the new one must be elsewhere.
        """

    def _renew(self) -> bool:
        """After every host has left on notice. Returns whether hosts are to be expected again."""
        return False

    @property
    def _size(self) -> int:
        return sum(self._meshes.values())

    def _add_mesh(self, name: str, count: int) -> None:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"a mesh's name becomes an attribute, which {name!r} cannot be")
        if name in self._meshes:
            raise ValueError(f"the job has a mesh named {name!r} already")
        if type(count) is not int or not 1 <= count <= MAX_HOSTS - self._size:
            raise ValueError(f"{name} cannot have {count!r} hosts; a job has 1 to {MAX_HOSTS:,}")
        self._meshes[name] = count

    def _patiently(self, call: Callable[[], _T]) -> _T:
        """For a call without which the launch would end."""
        patience = min(self._start_timeout or math.inf, _BUSY_SECONDS)
        deadline, pause, told = time.monotonic() + patience, 0.25, ""
        while True:
            try:
                return call()
            except Busy as error:
                if time.monotonic() > deadline:
                    raise Busy(f"after {patience:g} s, {error}") from None
                if str(error) != told:
                    told = str(error)
                    note = f"roost: trying again for up to {patience:g} s: {error}"
                    print(note, file=sys.stderr, flush=True)
            time.sleep(pause := min(2 * pause, 15))

    def _host_command(self, python: str, *flags: str) -> list[str]:
        once = ["--once", str(_FIRST_CONTACT_SECONDS)] if self._terms.once else []
        return [python, "-m", "roost", "host", *flags, *once]

    def can_run(self, spec: JobTrait) -> bool:
        if not isinstance(spec, type(self)) or type(spec) is not type(self):
            return False
        if (list(spec._meshes.items()), spec._spec()) != (list(self._meshes.items()), self._spec()):
            return False
        try:
            spec._patiently(self._roll)
        except JobError:
            return False
        return True

    def _stand_in_for(self, spec: JobTrait) -> None:
        assert isinstance(spec, HostsJob)
        self._start_timeout = spec._start_timeout

    def kill(self) -> None:
        """Stops this program's procs first, so that their end is no failure."""
        try:
            here = started_process()
            if (meshes := _given_out.pop(self, [])) and here is not None and not here.ended:
                for stopping in [mesh.stop() for mesh in meshes]:
                    block(stopping)
        finally:
            super().kill()

    def _await_hosts(self, meanwhile: Callable[[], None] = lambda: None) -> list[Host]:
        began, told = time.monotonic(), ""
        for attempt in itertools.count():
            meanwhile()
            try:
                roll = self._roll()
            except ConnectionError as error:
                roll = Roll([None] * self._size, str(error))
            hosts = [host for host in roll.hosts if host is not None]
            if len(hosts) == self._size:
                return hosts
            waited, reason = time.monotonic() - began, roll.reason or "they are starting"
            if waited > (self._start_timeout or math.inf):
                raise JobError(
                    f"after {self._start_timeout:g} s, {len(hosts)} of the job's {self._size} "
                    f"hosts are up: {reason}"
                )
            if waited > _QUIET_SECONDS and reason != told:
                told = reason
                print(f"roost: waiting for hosts: {reason}", file=sys.stderr, flush=True)
            time.sleep(min(0.02 * (attempt + 1), self._poll_seconds))
        raise AssertionError

    def _state(self) -> JobState:
        if not self._meshes:
            raise ValueError("the job has no mesh")
        hosts, token = iter(self._await_hosts()), _core.Token(self._patiently(self._token))
        groups = {name: list(itertools.islice(hosts, n)) for name, n in self._meshes.items()}
        reaching = {name: reach(group, token, name) for name, group in groups.items()}
        try:
            for name, group in groups.items():
                try:
                    editions = reaching[name].get()
                except SupervisionError as error:
                    # The question went to an earlier job's host at that address, which has ended.
                    if " was lost: " not in str(error):
                        raise
                    reaching[name] = reach(group, token, name)
                    editions = reaching[name].get()
                check_editions(group, editions)
        except (SupervisionError, ValueError) as error:
            raise JobError(str(error)) from None
        meshes = {name: mesh_of(groups[name], reaching[name]) for name in groups}
        _given_out.setdefault(self, []).extend(meshes.values())
        return JobState(meshes)
