"""What a job's supervisors tell each other, beside the events that are logged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from roost._launch.site import Site
from roost._run.events import Event, Fault
from roost.actor._workers import Host


@dataclass(frozen=True)
class Ready:
    """A host can take replicas."""

    site: Site
    agent_pid: int


@dataclass(frozen=True)
class Unfit:
    """A host cannot, or cannot keep the lighthouse running."""

    reason: str


@dataclass(frozen=True)
class Noticed:
    """A host is about to be taken away."""


@dataclass(frozen=True, order=True)
class Listening:
    """Where a lighthouse is. The one of the highest term counts."""

    term: int
    address: str


@dataclass(frozen=True)
class Evicted:
    """The lighthouse has fenced a trainer that may still be alive."""

    replica: int
    incarnation: int
    fault: Fault


@dataclass(frozen=True)
class Isolated:
    """The lighthouse hears fewer than half of the replicas."""


@dataclass(frozen=True)
class Leaving:
    """A replica has given up its seat, and still has its state."""

    replica: int
    step: int
    writes: bool


@dataclass(frozen=True)
class Writing:
    """A trainer that is to be ended is finishing a checkpoint. It is told at each check."""

    replica: int
    is_news: bool


@dataclass(frozen=True)
class Stacks:
    replica: int
    by_rank: Mapping[int, str]


ToJobActor = (
    Event | Ready | Unfit | Noticed | Listening | Evicted | Isolated | Leaving | Writing | Stacks
)


@dataclass(frozen=True)
class Released:
    """The job has lost this host or given it up, and wants another."""

    host: Host
    avoid: bool = False


@dataclass(frozen=True)
class Evacuated:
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
    """All that a detached job did without a controller has been told."""


@dataclass(frozen=True)
class Receipt:
    """The stamp of each steward's last message. It goes back once those are safe in the log."""

    stamps: Mapping[str, float]


@dataclass(frozen=True)
class Stopped:
    """The trainers have ended as asked, and their last checkpoints have been told."""


ToController = (
    Event
    | Released
    | Evacuated
    | NotRenewed
    | HostsEnded
    | OutOfTouch
    | CaughtUp
    | Receipt
    | Writing
    | Stacks
    | Stopped
)
