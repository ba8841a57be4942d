"""Jobs whose hosts each run `roost host`. The launcher drives a scheduler through this class."""

from __future__ import annotations

import abc
import itertools
import keyword
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from roost import _core
from roost._common.stderr import warn
from roost.actor import HostMesh, SupervisionError
from roost.actor._runtime import started_process
from roost.actor._waiting import block
from roost.actor._workers import Host, check_versions, connect, mesh_of
from roost.job._allocation import Allocation, HostList
from roost.job._base import JobState, JobTrait
from roost.job._errors import JobError as JobError
from roost.job._errors import polling, retry_while_busy
from roost.job._format_1 import upgrade

MAX_HOSTS = 1 << 16

_T = TypeVar("_T")

_QUIET_SECONDS = 10
# How long a host that ends with its controller waits for that to connect.
_FIRST_CONTACT_SECONDS = 600

_meshes_in_use: weakref.WeakKeyDictionary[HostsJob, list[HostMesh]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class LaunchOptions:
    """What `roost train` and `roost run` ask of a job beyond its description."""

    once: bool = False
    """Each host ends with its last proc, and the job with its last host."""
    on_requeue: Sequence[str] = ()
    """A command to run beside the hosts each time the scheduler starts the job again."""


class HostsJob(JobTrait):
    """The description of a job. A subclass's `_create` launches it, and sets `_allocation`."""

    _launch_options = LaunchOptions()
    _poll_seconds = 1.0
    """The longest pause between two polls while hosts are awaited."""
    _has_batch_mode = False
    _is_waiting = False

    def __init__(self, meshes: Mapping[str, int], start_timeout: float | None) -> None:
        if start_timeout is not None and not start_timeout > 0:
            raise ValueError(f"the timeout must be above 0 seconds, or None, not {start_timeout}")
        if not isinstance(meshes, Mapping):
            raise TypeError(f"meshes takes names and counts, like {{'hosts': 4}}, not {meshes!r}")
        self._format = 2  # Of the pickle.
        self._start_timeout = start_timeout
        self._allocation: Allocation | None = None
        self._meshes: dict[str, int] = {}
        for name, count in meshes.items():
            self._add_mesh(name, count)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_format" in state else upgrade(state))

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns what would be submitted. The text has no secret, and no scheduler is asked."""

    @abc.abstractmethod
    def _spec(self) -> Hashable:
        """Is equal for two jobs of this class if the hosts of one will do for the other."""

    def apply(self, client_script: str | None = None) -> None:
        """Launches the job, unless that is done, and does not wait for its hosts.

        Args:
            client_script: a Python file for the job to run by itself. Only SLURM can do that.
        """
        if client_script is not None and not self._has_batch_mode:
            raise RuntimeError(f"a {type(self).__name__} has no batch mode")
        if not self._meshes:
            raise ValueError("the job has no mesh")
        super().apply(client_script)

    def can_run(self, spec: JobTrait) -> bool:
        """Returns whether this job is alive, and was described just like `spec`."""
        if not isinstance(spec, type(self)) or type(spec) is not type(self):
            return False
        if (list(spec._meshes.items()), spec._spec()) != (list(self._meshes.items()), self._spec()):
            return False
        try:
            spec._retry_while_busy(self._list_hosts)
        except JobError:
            return False
        return True

    def kill(self) -> None:
        """Ends the job. This program's procs are stopped first, so that their end is no failure."""
        try:
            here = started_process()
            if (meshes := _meshes_in_use.pop(self, [])) and here is not None and not here.ended:
                for stopping in [mesh.stop() for mesh in meshes]:
                    block(stopping)
        finally:
            super().kill()

    def _kill(self) -> None:
        if self._allocation is not None:
            self._allocation.release()

    def _reuse_for(self, spec: JobTrait) -> None:
        assert isinstance(spec, HostsJob)
        self._start_timeout = spec._start_timeout

    @property
    def _size(self) -> int:
        return sum(self._meshes.values())

    def _add_mesh(self, name: str, count: int) -> None:
        if self.active:
            raise RuntimeError("add all meshes before the job is launched")
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"a mesh's name becomes an attribute, which {name!r} cannot be")
        if name in self._meshes:
            raise ValueError(f"the job has a mesh named {name!r} already")
        if type(count) is not int or not 1 <= count <= MAX_HOSTS - self._size:
            raise ValueError(f"{name} cannot have {count!r} hosts; a job has 1 to {MAX_HOSTS:,}")
        self._meshes[name] = count

    def _host_command(self, python: str, *flags: str) -> list[str]:
        once = ["--once", str(_FIRST_CONTACT_SECONDS)] if self._launch_options.once else []
        return [python, "-m", "roost", "host", *flags, *once]

    @property
    def _launched(self) -> Allocation:
        if self._allocation is None:
            raise JobError("the job has not been launched")
        return self._allocation

    # The launcher calls the next six. `Allocation` describes the first four.

    def _token(self) -> bytes:
        return self._launched.token()

    def _list_hosts(self, read_only: bool = False) -> HostList:
        self._launched.was_complete |= self._has_connected  # The cache was written before that.
        # Under `once`, an early host may give up on the controller while others are still queued.
        refill = self._is_waiting and self._launch_options.once
        return self._launched.poll(is_starting=self._is_waiting, refill=refill, read_only=read_only)

    def _replace(self, host: Host, *, avoid: bool) -> None:
        if self._allocation is not None:
            self._allocation.replace(host, avoid=avoid)

    def _renew(self) -> bool:
        return self._allocation is not None and self._allocation.renew()

    def _retry_while_busy(self, call: Callable[[], _T]) -> _T:
        return retry_while_busy(call, self._start_timeout)

    def _await_hosts(self, meanwhile: Callable[[], None] = lambda: None) -> list[Host]:
        """Waits until all hosts are up, and calls `meanwhile` before each poll."""
        shown = ""
        for waited in polling(self._start_timeout, self._poll_seconds):
            meanwhile()
            self._is_waiting = True
            try:
                listed = self._list_hosts()
            except ConnectionError as error:
                listed = HostList([], str(error))
            finally:
                self._is_waiting = False
            hosts = [host for host in listed.hosts if host is not None]
            if len(hosts) == self._size:
                return hosts
            reason = listed.reason or "they are starting"
            if waited > _QUIET_SECONDS and reason != shown:
                warn(f"waiting for hosts: {(shown := reason)}")
        raise JobError(
            f"after {self._start_timeout:g} s, {len(hosts)} of the job's {self._size} "
            f"hosts are up: {reason}"
        )

    def _state(self) -> JobState:
        hosts, token = iter(self._await_hosts()), _core.Token(self._retry_while_busy(self._token))
        groups = {name: list(itertools.islice(hosts, n)) for name, n in self._meshes.items()}
        reaching = {name: connect(group, token, name) for name, group in groups.items()}
        try:
            for name, group in groups.items():
                try:
                    versions = reaching[name].get()
                except SupervisionError as error:
                    # The question went to an earlier job's host at that address, which has ended.
                    if error._outcome is not _core.Outcome.HOST_LOST:
                        raise
                    reaching[name] = connect(group, token, name)
                    versions = reaching[name].get()
                check_versions(group, versions)
        except (SupervisionError, ValueError) as error:
            raise JobError(str(error)) from None
        meshes = {name: mesh_of(groups[name], reaching[name]) for name in groups}
        _meshes_in_use.setdefault(self, []).extend(meshes.values())
        return JobState(meshes)
