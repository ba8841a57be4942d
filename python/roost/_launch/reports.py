"""What a job's supervisors report to each other, beside the events that are logged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from roost._launch.site import HostInfo
from roost._run.events import Event, Fault
from roost.actor._workers import Host


@dataclass(frozen=True)
class HostReady:
    """A host can take replicas."""

    info: HostInfo
    agent_pid: int


@dataclass(frozen=True)
class Unfit:
    """A host cannot be made ready, or cannot keep the lighthouse running."""

    reason: str


@dataclass(frozen=True)
class Notice:
    """A host is about to be taken away."""


@dataclass(frozen=True, order=True)
class Listening:
    """Where a lighthouse is. The one of the highest term counts."""

    term: int = 0
    address: str = ""


@dataclass(frozen=True)
class Evicted:
    """The lighthouse has fenced a trainer that may still be alive."""

    replica: int
    incarnation: int
    fault: Fault


@dataclass(frozen=True)
class TrainerDied:
    """For the lighthouse: this incarnation is gone, and so are all before it."""

    replica: int
    incarnation: int


@dataclass(frozen=True)
class Isolated:
    """The lighthouse hears fewer than half of the replicas."""


@dataclass(frozen=True)
class Leaving:
    """A replica has left the lighthouse's view, and still has its state."""

    step: int
    writes: bool


@dataclass(frozen=True)
class Writing:
    """A replica is still busy with a checkpoint, and must not be stopped. It comes at each tick."""

    replica: int
    is_news: bool = False


@dataclass(frozen=True)
class Stacks:
    replica: int
    by_rank: Mapping[int, str]


Report = (
    Event | HostReady | Unfit | Notice | Listening | Evicted | Isolated | Leaving | Writing | Stacks
)
"""From a supervisor on a host to the JobSupervisor."""


class Entry(NamedTuple):
    stamp: float
    """The sender's clock. It rises with each entry, and is the event's time in the log."""
    sender: int
    report: Report


@dataclass(frozen=True)
class ReplaceHost:
    """The job has lost this host or given it up, and wants another."""

    host: Host
    avoid: bool


@dataclass(frozen=True)
class RenewHosts:
    """All hosts had notice, and the job has left them."""

    hosts: Sequence[Host]


@dataclass(frozen=True)
class NotRenewed:
    """No hosts are to be expected after that."""


@dataclass(frozen=True)
class HostsEnded:
    """The scheduler's job is over."""

    reason: str


@dataclass(frozen=True)
class OutOfTouch:
    """No host of a detached job answers, so it may be the controller that is cut off."""


@dataclass(frozen=True)
class CaughtUp:
    """All that a detached job did without a controller has been reported."""


@dataclass(frozen=True)
class Receipt:
    """The stamp of each supervisor's last report. It goes back once those are safe in the log."""

    stamps: Mapping[int, float]


@dataclass(frozen=True)
class Stopped:
    """The trainers have ended as asked, and their last checkpoints have been reported."""


@dataclass(frozen=True)
class Steps:
    """Several reports of steps and their metrics, each with its time."""

    reports: Sequence[tuple[float, Any]]


ToController = (
    Event
    | Steps
    | ReplaceHost
    | RenewHosts
    | NotRenewed
    | HostsEnded
    | OutOfTouch
    | CaughtUp
    | Receipt
    | Writing
    | Stacks
    | Stopped
)

Stamped = tuple[float | None, ToController]
"""With the time of a report that a later controller may get again."""
