"""What the two ways of syncing have in common."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Generator
from typing import Any

from roost.ft._queue import ShareQueue
from roost.ft._state import Fingerprints
from roost.ft._step import Share, Step, StepOutcome
from roost.ft._worker import Worker


class Kind(enum.IntEnum):
    """Of a round. Replicas that differ in it are at different points of the program."""

    STEP = 1
    ONCE = 2
    SYNC = 3
    COMPARISON = 4


class Rounds(abc.ABC):
    """Decides which rounds of the commit protocol a loop's steps take."""

    keeps_state: bool
    """The weights stay as they are from a step's start to the next commit."""

    def __init__(self, worker: Worker, shares: int, own: dict[str, Any]) -> None:
        self._worker = worker
        self._shares = shares
        self._own = own
        self._queue = ShareQueue(own.setdefault("queue", {}))
        self.leads = False
        """This replica writes the checkpoints."""
        self.wants_stop = False
        self.wants_checkpoint: Callable[[], bool] = lambda: False
        self.is_checkpoint_wanted = False
        """By any replica. All learn of that in the same step, unless they sync less often."""

    @property
    @abc.abstractmethod
    def floats(self) -> int:
        """Of the largest round."""

    @property
    def at_entry(self) -> bool:
        """Whether a joiner could start at the coming step."""
        return True

    @abc.abstractmethod
    def digest(self) -> int:
        """Of the weights that all replicas share, cheaply."""

    @abc.abstractmethod
    def audit(self) -> int:
        """Of those that are trained, in full."""

    @abc.abstractmethod
    def fingerprints(self) -> Fingerprints:
        """Of all that must be alike on the replicas, in full."""

    @abc.abstractmethod
    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]: ...

    def between_steps(self) -> None:  # noqa: B027
        """Runs once the loop's body has ended."""

    def agree_on_stop(self) -> None:  # noqa: B027
        """Runs if another step is due."""

    @abc.abstractmethod
    def begin_step(self, replaying: bool) -> bool:
        """Returns whether this replica only replays it."""

    def on_restored(self) -> None:
        self._worker.gradients.lay_out()

    def on_founding(self) -> None:  # noqa: B027
        pass

    def on_compared(self, has_first_seat: bool) -> None:
        self.leads = has_first_seat

    def before_once(self) -> None:  # noqa: B027
        pass

    def end_loop(self) -> None:  # noqa: B027
        """Leaves all replicas with the same weights."""
