"""What the processes of a job report to its controller. Most become lines of the event log.

Journals store these by the names of their classes and fields.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from roost._core import Cause, Drain, ReplicaOutcome


@dataclass(frozen=True)
class Started:
    role: str
    host: str
    pid: int
    replica: int | None = None
    rank: int = 0


@dataclass(frozen=True)
class WarmingUp:
    """The replica's first pass begins. No lighthouse watches it until it is Joining."""


@dataclass(frozen=True)
class Joining:
    """The replica's program has built its model, and asks for the job's state."""

    replica: int


@dataclass(frozen=True)
class Joined:
    """The lighthouse has admitted the replica, which so holds the newest state."""

    replica: int
    step: int
    bytes: int
    donors: list[int]
    """Empty for the replica whose own state the job begins with."""
    replayed: int = 0
    exact_shares: int | None = None
    """If survivors will compute the shares of the dead."""
    reports_late: bool = False
    """Its steps are reported only at each sync."""


@dataclass(frozen=True)
class Committed:
    """Every replica tells its supervisor of every step, and the leader's passes that on."""

    reporter: int
    step: int
    loss: float
    weight: float
    replicas: list[int]
    shares: Sequence[int]
    skipped: bool
    digest: int | None = None
    """Of the weights that the step began with."""
    requeued: Sequence[int] = ()
    """Shares of earlier steps whose replica was lost before every fragment had synced them."""
    epoch: int = 0
    """Of the reporter's view, if it has been admitted."""
    leads: bool = True


@dataclass(frozen=True)
class Measured:
    """What the leader gave to `step.log`. Under DiLoCo it comes ahead of its step."""

    step: int
    values: Mapping[str, float]
    epoch: int = 0


@dataclass(frozen=True)
class Weighed:
    """The hash of the weights at the end of a loop."""

    step: int
    digest: int


@dataclass(frozen=True)
class Called:
    """A call of once whose results are plain, and which has changed no state."""

    step: int
    call: int
    """Counts those since that step began."""
    results: Sequence[object]
    """By rank."""


@dataclass(frozen=True)
class Checkpointed:
    step: int
    on_leaving: bool
    needs_upload: bool = False
    """It was written on a host that does not see the run folder, and counts once it is there."""


@dataclass(frozen=True)
class CheckpointTrouble:
    step: int
    kind: Literal["damaged", "unwritten"]
    cause: str


@dataclass(frozen=True)
class Resumed:
    step: int
    """0 if there was no checkpoint, and the job has begun again."""
    reported: int
    """The last step that had been reported by then. Under DiLoCo it trails."""
    epoch: int = 0
    """Steps of an earlier one belong to the history that was lost."""


@dataclass(frozen=True)
class Paused:
    """The others stood still for a replica that could not catch up."""

    replica: int
    seconds: float


@dataclass(frozen=True)
class Advanced:
    """The replica has got to another share or step. Under DiLoCo nothing else tells for long."""

    replica: int


@dataclass(frozen=True)
class Stalled:
    """These replicas are alive, and make no progress."""

    replicas: list[int]
    seconds: float
    stacks: str


@dataclass(frozen=True)
class StoreUnwritable:
    """The job waits, since the lighthouse cannot write to the run folder."""

    cause: str
    """Empty once it can again."""


@dataclass(frozen=True)
class SumPath:
    """How a rank's gradients on a GPU reach the other replicas, at first and at each change."""

    replica: int
    rank: int
    why_staged: str
    """Empty if NCCL carries them."""
    is_nccl_off: bool = field(default_factory=lambda: os.environ.get("ROOST_NCCL") == "0")
    """The user has turned it off for the process that reports this."""


@dataclass(frozen=True)
class Position:
    """Where in the training loop a trainer is."""

    step: int
    share: int | None = None
    committed: bool = False
    in_once: bool = False


@dataclass(frozen=True)
class Fault:
    role: Literal["trainer", "lighthouse", "supervisor", "host"]
    replica: int | None
    kind: Cause
    cause: str
    """For people. Nothing is decided by this text."""
    host: str
    position: Position | None = None
    """Of a trainer that has joined, and could still report it."""
    origin: str | None = None
    """Of what may be a bug: an exception's type and where it was raised."""
    rank: int | None = None
    stack: str | None = None
    """Of a trainer that hung."""
    gpu: str | None = None
    """The PCI address of a GPU that may be to blame."""

    def came_after(self, step: int) -> bool:
        """Whether it was in the code that follows that step's commit."""
        return self.position == Position(step, committed=True)

    @property
    def victim(self) -> str:
        if self.role == "host":
            return f"the host {self.host}" + (
                "" if self.replica is None else f", with replica {self.replica}"
            )
        return f"the {self.role}" if self.replica is None else f"replica {self.replica}"


@dataclass(frozen=True)
class Retired:
    """The replica will not be started again, unless it is displaced and gets another host."""

    replica: int
    how: ReplicaOutcome
    completed: int = 0
    """The last step of one that finished. This can overtake its report of that step."""
    leads: bool | None = None
    """If its script has asked that after the last step."""


@dataclass(frozen=True)
class Halted:
    """The job cannot go on."""

    reason: str
    can_checkpoint: bool = False


@dataclass(frozen=True)
class Placed:
    """A replica that was waiting has got these hosts."""

    replica: int
    hosts: Sequence[str]


@dataclass(frozen=True)
class HostDraining:
    """Its replicas leave at the end of the step."""

    host: str
    why: Drain


@dataclass(frozen=True)
class GpuSetAside:
    """That replica moves, and no other gets its GPUs."""

    host: str
    gpu: str
    replica: int


Event = (
    Started
    | WarmingUp
    | Joining
    | Joined
    | Committed
    | Measured
    | Weighed
    | Called
    | Checkpointed
    | CheckpointTrouble
    | Resumed
    | Paused
    | Advanced
    | Stalled
    | StoreUnwritable
    | SumPath
    | Fault
    | Retired
    | Halted
    | Placed
    | HostDraining
    | GpuSetAside
)


def remark_on(event: Event) -> str | None:
    """What a user must be told of checkpoints, pauses and slow paths, under any launcher."""
    match event:
        case Resumed(step=0):
            return "there is no checkpoint yet, so the job begins again from its first state"
        case Resumed():
            return f"resumed from the checkpoint of step {event.step}"
        case CheckpointTrouble(kind="damaged"):
            return f"the checkpoint of step {event.step} is damaged: {event.cause}"
        case CheckpointTrouble():
            return f"the checkpoint of step {event.step} could not be written: {event.cause}"
        case Paused():
            return f"paused for {event.seconds:.3f} s, so that replica {event.replica} could join"
        case Stalled():
            return (
                f"no progress for {event.seconds:.0f} s. It may be slow work, so nothing is "
                f"killed; if it is, raise --hang-timeout.\n{event.stacks}"
            )
        case StoreUnwritable(cause=""):
            return "the run folder can be written again, and the job goes on"
        case StoreUnwritable():
            return f"the job waits until its run folder can be written again: {event.cause}"
        case SumPath(why_staged=why, is_nccl_off=False) if why:
            return (
                f"warning: gradients pass through the host's memory, which is slow, without NCCL: "
                f"{why}. `roost doctor` checks it"
            )
    return None
