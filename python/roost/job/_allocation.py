"""The hosts of a job that has been launched, and all that a scheduler has to supply for them."""

from __future__ import annotations

import abc
import contextlib
import enum
import time
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass

from roost._common.stderr import warn
from roost.actor._workers import Host
from roost.job._errors import JobError
from roost.job._replacement import EndHost, Instance, Replacements, StartHost, State, Warn


@dataclass(frozen=True)
class Listing:
    """What a scheduler says of a job at one moment."""

    slots: Sequence[Sequence[Instance]]
    """The instances of each slot, the newest first, in the order of the meshes."""
    reason: str = ""
    """Why some hosts are not up, in the scheduler's words."""
    ending: str = ""
    """Why the job is over, unless a host can still be started."""


@dataclass(frozen=True)
class HostList:
    """The hosts that can be used."""

    hosts: Sequence[Host | None]
    """One for each slot. It is None while no host is up there."""
    reason: str = ""
    """Why some are not up, in the scheduler's words."""
    replacing: Set[int] = frozenset()
    """The slots for which a new host is wanted."""


class Started(enum.Enum):
    IN_PLACE = enum.auto()
    """The host starts on a machine that the job holds."""
    QUEUED = enum.auto()
    """The scheduler has been asked for a machine."""
    NOT_NOW = enum.auto()
    """Nothing was done. The next poll asks again."""


class Allocation(abc.ABC):
    """Carries out the decisions of `Replacements` with a scheduler's own calls.

    It is pickled with its job. Its methods may block on the scheduler, but never for ever, and one
    thread calls them at a time. They raise ConnectionError if the scheduler does not answer.
    """

    def __init__(self) -> None:
        self.was_complete = False
        """Whether all its hosts have ever been up together."""
        self._replacements = Replacements()
        self._seen: dict[tuple[str, str], Instance] = {}  # By host, the oldest first.

    @abc.abstractmethod
    def token(self) -> bytes:
        """Reads the job's secret from a file or a Secret. It is never kept in this object."""

    @abc.abstractmethod
    def list_hosts(self) -> Listing:
        """Raises JobError if the job is gone, or can never start."""

    def start_host(self, slot: int, avoided: Collection[str]) -> Started:
        """Begins the slot's next generation, without waiting. Raises JobError if it is refused."""
        return Started.NOT_NOW

    def end_host(self, instance: Instance) -> None:  # noqa: B027
        """Gives up an instance, which may have ended already, without waiting."""

    def restart(self) -> bool:
        """Prepares for all hosts to come back after a notice. Returns False if they cannot."""
        return False

    @abc.abstractmethod
    def release(self) -> None:
        """Ends all hosts, gives their machines back, and waits for that. It may be repeated."""

    def poll(
        self, *, is_starting: bool = False, refill: bool = False, read_only: bool = False
    ) -> HostList:
        """Lists the hosts, and takes each replacement one step on.

        Args:
            is_starting: leaves out hosts that are leaving, which are not worth beginning with.
            refill: replaces every host that has ended, without being asked to.
            read_only: starts and ends no host, as befits anybody but the job's controller.

        Raises:
            JobError: the job has ended, or can never start.
        """
        listing = self.list_hosts()
        for instances in listing.slots:
            for each in reversed(instances):
                if each.host is not None:
                    self._seen.pop(_key(each.host), None)
                    self._seen[_key(each.host)] = each
            if refill and not listing.ending and instances and instances[0].state is State.ENDED:
                self._replacements.request(instances[0])
        has_started = not read_only and self._replace_hosts(listing)
        if listing.ending and not has_started:
            raise JobError(listing.ending)
        usable = (State.UP,) if is_starting else (State.UP, State.LEAVING)
        hosts = [next((i.host for i in slot if i.state in usable), None) for slot in listing.slots]
        self.was_complete |= None not in hosts
        return HostList(hosts, listing.reason, self._replacements.wanted)

    def replace(self, host: Host, *, avoid: bool) -> None:
        """Asks for a host in place of one that is lost or leaving, and does not wait for it.

        With `avoid`, the host's machine keeps failing, and gets no host again.
        """
        if (instance := self._seen.get(_key(host))) is None:
            return
        avoid = avoid or instance.machine in self._replacements.avoided
        self._replacements.request(instance, avoid=avoid)
        # If the scheduler cannot be told, this process may be the one that is cut off. The host is
        # then kept for as long as the scheduler says that it is up. The next poll reports errors.
        with contextlib.suppress(ConnectionError, JobError):
            self.end_host(instance)
            self.poll()

    def renew(self) -> bool:
        """Asks for all hosts again after they have had notice. Returns whether they will come."""
        if not self.restart():
            return False
        for instance in {each.slot: each for each in self._seen.values()}.values():
            self._replacements.request(instance)
        try:
            with contextlib.suppress(ConnectionError):
                self.poll()
        except JobError:
            return False
        return True

    def _replace_hosts(self, listing: Listing) -> bool:
        """Returns whether a host was started."""
        has_started = False
        for action in self._replacements.decide(listing.slots, time.time()):
            match action:
                case StartHost(slot):
                    has_started |= self._start(slot)
                case EndHost(instance):
                    with contextlib.suppress(JobError):  # A refusal is not the end of the job.
                        self.end_host(instance)
                case Warn(text):
                    warn(text)
        return has_started

    def _start(self, slot: int) -> bool:
        try:
            outcome = self.start_host(slot, self._replacements.avoided)
        except JobError as error:
            warn(self._replacements.refused(slot, time.time(), str(error)).text)
            return False
        if outcome is not Started.NOT_NOW:
            self._replacements.started(slot, time.time(), is_queued=outcome is Started.QUEUED)
        return outcome is not Started.NOT_NOW


def only_instance(slot: int, host: Host | None) -> list[Instance]:
    """Describes a slot for a scheduler that cannot replace single hosts."""
    return [Instance(slot, 0, slot, State.STARTING if host is None else State.UP, host=host)]


def _key(host: Host) -> tuple[str, str]:
    """A new pod can get the address of an old one, and a tunnel differs between processes."""
    return host.address, host.name
