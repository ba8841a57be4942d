"""What the processes of a job tell its controller."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Started:
    role: str
    host: str
    pid: int
    replica: int | None = None


@dataclass(frozen=True)
class Joined:
    replica: int
    step: int
    bytes: int
    donors: list[int]
    """Empty for the replica whose own state the job begins with."""
    shares: int


@dataclass(frozen=True)
class Committed:
    """Every replica reports every step, so that the log has no gap whichever of them dies."""

    reporter: int
    step: int
    loss: float
    weight: float
    replicas: list[int]
    shares: range
    skipped: bool


@dataclass(frozen=True)
class Position:
    """Where in the training loop a trainer is."""

    step: int
    share: int | None = None
    committed: bool = False


@dataclass(frozen=True)
class Fault:
    role: str
    replica: int | None
    kind: str
    cause: str
    host: str
    position: Position | None = None
    """Of a trainer that has joined, and lived to tell."""
    origin: str | None = None
    """Of an exception: its type and where it was raised."""

    def came_after(self, step: int) -> bool:
        """Whether it was in the code that follows that step's commit."""
        return self.position == Position(step, committed=True)

    @property
    def victim(self) -> str:
        return f"the {self.role}" if self.replica is None else f"replica {self.replica}"


@dataclass(frozen=True)
class Retired:
    """The replica will not be started again."""

    replica: int
    how: Literal["finished", "late", "abandoned"]
    """It is late if it came after the job's end."""
    completed: int = 0
    """The last step of one that finished. This can overtake its report of that step."""


@dataclass(frozen=True)
class Halted:
    """The job cannot go on."""

    reason: str


Event = Started | Joined | Committed | Fault | Retired | Halted
