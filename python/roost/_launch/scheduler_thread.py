"""Deals with the scheduler for a running job, on a thread of its own, since that may be slow."""

from __future__ import annotations

import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Set

from roost import _core
from roost._common.output import say
from roost._launch.reports import HostsEnded, NotRenewed, ToController
from roost._launch.supervisors.job import JobSupervisor
from roost.actor import SupervisionError
from roost.actor._workers import Host, check_versions, connect
from roost.job._hosts import HostsJob, JobError

_REACH_SECONDS = 3
_PROBATION_SECONDS = 600
# So that a thousand jobs do not keep one scheduler busy. A lost link tells of most losses anyway.
_POLLS_TO_SKIP_WHEN_WHOLE = 10


def reach_all(job: HostsJob, hosts: Iterable[Host], timeout: float) -> dict[Host, str | None]:
    """For each host, why it cannot be used."""
    token = _core.Token(job._token())
    reaching = {host: connect([host], token, host.name, timeout) for host in hosts}
    troubles: dict[Host, str | None] = dict.fromkeys(reaching)
    for host, versions in reaching.items():
        try:
            check_versions([host], versions.get())
        except SupervisionError as error:
            troubles[host] = error._cause
        except ValueError as error:
            troubles[host] = str(error)
    return troubles


def _identity(host: Host) -> tuple[str, str]:
    """A new pod can get the address of an old one."""
    return host.address, host.name


class SchedulerThread:
    """Tells the job of hosts that come and go, and asks for new ones."""

    def __init__(self, job: HostsJob, on_change: Callable[[], None]) -> None:
        """`on_change` runs after a call that may have altered the job object."""
        self._job = job
        self._on_change = on_change
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._in_use: dict[tuple[str, str], Host] = {}
        self._replaced: set[tuple[str, str]] = set()
        self._not_before: dict[tuple[str, str], float] = {}
        self._probations: Counter[tuple[str, str]] = Counter()
        self._is_whole = False
        self._replacing: Set[int] | None = None  # As the job was last saved, if that is known.
        self._last_warning = ""

    def start(
        self, hosts: Collection[Host], actor: JobSupervisor, send: Callable[[ToController], None]
    ) -> None:
        self._in_use = {_identity(host): host for host in hosts}
        self._actor, self._send = actor, send
        self._thread = threading.Thread(target=self._run, name="roost-scheduler", daemon=True)
        self._thread.start()

    def replace(self, host: Host, avoid: bool) -> None:
        self._tasks.put(functools.partial(self._replace, host, avoid))

    def renew(self, hosts: Collection[Host]) -> None:
        self._tasks.put(functools.partial(self._renew, hosts))

    def stop(self) -> None:
        """Waits for the call that is under way."""
        self._tasks.put(None)
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        while True:
            pause = self._job._poll_seconds * (_POLLS_TO_SKIP_WHEN_WHOLE if self._is_whole else 1)
            try:
                task = self._tasks.get(timeout=pause)
            except queue.Empty:
                task = self._poll
            if task is None:
                return
            try:
                task()
            except Exception as error:  # The job can go on with the hosts that it has.
                self._warn(str(error))

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            self._last_warning = text
            say(f"warning: {text}")

    def _poll(self) -> None:
        try:
            polled = self._job._list_hosts()
        except JobError as error:
            self._send(HostsEnded(str(error)))
            return
        listed = {_identity(host): host for host in polled.hosts if host is not None}
        for identity in self._in_use.keys() - listed.keys():
            cause = polled.reason or "its scheduler no longer has it"
            self._actor.on_host_gone.broadcast(self._in_use.pop(identity), cause)
        now = time.monotonic()
        fresh = [
            host
            for identity, host in listed.items()
            if identity not in self._in_use and self._not_before.get(identity, now) <= now
        ]
        for host, trouble in reach_all(self._job, fresh, _REACH_SECONDS).items() if fresh else ():
            if trouble is None:
                self._in_use[_identity(host)] = host
                self._actor.add_host.broadcast(host)
            elif _identity(host) not in self._replaced:
                self._warn(trouble)
        self._is_whole = len(self._in_use) >= len(polled.hosts)
        if polled.replacing != self._replacing:  # Or the next controller would ask again.
            self._on_change()
            self._replacing = polled.replacing

    def _forget(self, host: Host) -> None:
        self._in_use.pop(_identity(host), None)
        self._is_whole, self._replacing = False, None

    def _replace(self, host: Host, avoid: bool) -> None:
        self._forget(host)
        identity, now = _identity(host), time.monotonic()
        if avoid:
            self._not_before[identity] = now + _PROBATION_SECONDS * 2 ** self._probations[identity]
            self._probations[identity] += 1
        self._replaced.add(identity)
        try:
            self._job._replace(host, avoid=avoid)
        finally:
            self._on_change()

    def _renew(self, hosts: Collection[Host]) -> None:
        for host in hosts:
            self._forget(host)
        is_renewed = False
        try:
            is_renewed = self._job._renew()
        finally:
            self._on_change()
            if not is_renewed:
                self._send(NotRenewed())
