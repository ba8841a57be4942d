"""What the ways of syncing have in common."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Generator

from roost.ft._data.queue import ShareQueue
from roost.ft._state.fingerprints import Fingerprints
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Share, Step, StepOutcome
from roost.ft._sync.worker import Worker


class RoundKind(enum.IntEnum):
    STEP = 1
    ONCE = 2
    SYNC = 3
    COMPARISON = 4


class SyncMethod(abc.ABC):
    """Decides which rounds of the commit protocol a loop's steps take."""

    is_every_step: bool
    """Each step is a round. Then the replicas' states are the same, and change only at commits."""

    def __init__(self, worker: Worker, state: RegisteredState, shares: int) -> None:
        self._worker = worker
        self._session = worker.session
        self._state = state
        self._internal = state.internal
        self._shares = shares
        self._queue = ShareQueue(state.internal.setdefault("queue", {}))
        self.leads = False
        """This replica writes the checkpoints."""
        self.wants_stop = False
        self.check_unchanged: Callable[[], None] = lambda: None
        """Raises if the shares have changed the state. It is called before they count."""
        self.wants_checkpoint: Callable[[], bool] = lambda: False
        self.is_checkpoint_wanted = False
        """Some replica wants one. All learn of that in the same step."""

    @property
    @abc.abstractmethod
    def floats(self) -> int:
        """The length of the largest vector that a round sums."""

    @property
    def can_admit(self) -> bool:
        """Whether a healed replica could start at the coming step."""
        return True

    @abc.abstractmethod
    def sampled_digest(self) -> Callable[[], int]:
        """A cheap digest of the weights that all replicas share."""

    @abc.abstractmethod
    def full_digest(self) -> int:
        """A digest of every element of those weights."""

    @abc.abstractmethod
    def fingerprints(self) -> Fingerprints:
        """Those of all that must be the same on the replicas, in full."""

    @abc.abstractmethod
    def begin_step(self, is_replay: bool) -> bool:
        """Returns whether this replica computes nothing that counts in the step."""

    @abc.abstractmethod
    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        """Yields this replica's shares of the step, and then sets each parameter's `.grad`."""

    def between_steps(self) -> None:  # noqa: B027
        """Runs once the loop's body has ended."""

    def agree_on_stop(self) -> None:  # noqa: B027
        """Runs if another step is due."""

    def finish_round(self) -> None:  # noqa: B027
        """Waits for a round that runs in the background, so that another can begin."""

    def end_loop(self) -> None:  # noqa: B027
        """Leaves all replicas with the same weights."""

    def on_initialized(self) -> None:  # noqa: B027
        """The job starts, or resumes, from this replica's state."""

    def on_restored(self) -> None:
        self._worker.gradients.lay_out()

    def on_compared(self, is_first_voter: bool) -> None:
        self.leads = is_first_voter
