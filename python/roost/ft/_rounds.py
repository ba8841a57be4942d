"""The state machine by which a trainer takes part in rounds, under every sync method and adapter.

A *round* is what one commit decides. Each replica computes the shares that it is dealt, brings a
*note*, and may bring vectors to be summed. After the commit all have the sum and all notes.

    JOIN ─► SCRIPT ◄─► ENTER
              ▲ │
       commit │ ▼ begin
             ROUND ◄─► COMPUTE
              ▲ │
              │ ▼
              VOTE

If a peer dies during VOTE, more shares may follow. A replica that is catching up *replays*: it gets
each commit in ROUND, without computing or voting. The caller installs a commit's sum.
"""

from __future__ import annotations

import enum
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from roost import _core
from roost.ft._collector import Target
from roost.ft._devices import stream_of
from roost.ft._tensors import as_floats

WhileIdle = Callable[[], None]


def _nothing() -> None:
    pass


class Phase(enum.Enum):
    JOIN = enum.auto()
    """It waits for the job's state."""
    SCRIPT = enum.auto()
    """The script runs its own code."""
    ENTER = enum.auto()
    """It waits at the top of a step, where peers can heal from it."""
    ROUND = enum.auto()
    """It waits for its next task in a round."""
    COMPUTE = enum.auto()
    VOTE = enum.auto()
    """It sums with the others, and then votes."""


class Round(NamedTuple):
    """What a replica brings to a round. See replica::RoundSpec for the fields after `note`."""

    kind: int
    """Replicas that begin rounds of different kinds are at different points of the script."""
    digest: Callable[[], int]
    """Of the weights. A replica whose digest differs from the majority's is evicted."""
    note: Callable[[], object]
    """Both are called once all shares are computed, and again after a peer's death."""
    dealt: bool = False
    idle: bool = False
    floats: int = 0
    doubles: int = 0
    quantized: bool = False
    in_lockstep: bool = False


class Commit(NamedTuple):
    replicas: list[int]
    notes: list[Any]
    """Of those replicas."""
    sum: object
    """For `as_floats`. It lasts until the next round begins."""


class Driver(Protocol):
    """What `Rounds` needs of a Session."""

    def next_action(self, while_idle: WhileIdle) -> object: ...
    def break_collective_if_drilled(self) -> None: ...


class Rounds:
    def __init__(
        self, participant: _core.Participant, driver: Driver, device: torch.device
    ) -> None:
        self._participant = participant
        self._driver = driver
        self._device = device
        self.phase = Phase.JOIN
        self.leads = False
        """Whether this replica was the first voter of the last commit."""
        self._lent: list[object] = []  # The core's threads read these.
        participant.keep_alive(self._lent)

    def join(self, while_idle: WhileIdle) -> bool:
        """Returns whether the replica has steps to replay before it takes part."""
        return self._await_proceed(Phase.JOIN, while_idle)

    def enter(self, while_idle: WhileIdle = _nothing) -> bool:
        """Waits until a step may begin, and returns whether that is only replayed.

        If `while_idle` raises, another call goes on waiting.
        """
        if self.phase is not Phase.ENTER:
            self._move(Phase.SCRIPT, Phase.ENTER)
            self._participant.enter()
        return self._await_proceed(Phase.ENTER, while_idle)

    def begin(self, round_: Round) -> None:
        self._move(Phase.SCRIPT, Phase.ROUND)
        self._round = round_
        self._participant.begin(
            round_.kind,
            round_.floats,
            round_.doubles,
            round_.dealt,
            round_.quantized,
            round_.idle,
            stream_of(self._device),
            round_.in_lockstep,
        )

    def next_task(self) -> _core.Compute | Commit:
        """Votes on the way. After a share, call `computed`."""
        while True:
            action = self._driver.next_action(_nothing)
            if isinstance(action, _core.Compute):
                self._move(Phase.ROUND, Phase.COMPUTE)
                self._lent.clear()
                return action
            if isinstance(action, _core.Commit):
                self._move(Phase.ROUND, Phase.SCRIPT)
                self._lent.clear()
                return self._checked(action)
            assert isinstance(action, _core.Reduce)
            self._move(Phase.ROUND, Phase.VOTE)
            try:
                self._participant.reduce(*self._ballot())
            finally:
                self._move(Phase.VOTE, Phase.ROUND)

    def open_target(self, can_lend: bool = False) -> Target:
        """For the share that is being computed or, if the round is not dealt, for this replica."""
        try:
            addend = self._participant.open_addend(can_lend)
        except _core.GpuError:
            # After a fault a replica may need one vector more, and torch keeps all it has had.
            torch.cuda.empty_cache()
            addend = self._participant.open_addend(can_lend)
        lend = self._lend if addend.is_lent else None
        return Target(as_floats(addend.vector), addend.adds, self._filled, lend)

    def computed(self, took_work: bool) -> None:
        self._move(Phase.COMPUTE, Phase.ROUND)
        self._participant.computed(took_work, stream_of(self._device))

    def overlap(self) -> None:
        """Sums a round that is not dealt in the background, until `finish`."""
        self._participant.overlap(*self._ballot())

    def finish(self) -> Commit:
        """Computes none of the shares that it may be dealt meanwhile."""
        while not isinstance(task := self.next_task(), Commit):
            self.computed(took_work=False)
        return task

    def exchange(self, kind: int, note: object, digest: int = 0) -> Commit:
        """Takes a round without a sum."""
        self.begin(Round(kind, lambda: digest, lambda: note))
        return self.finish()

    def _move(self, old: Phase, new: Phase) -> None:
        assert self.phase is old, f"{self.phase} cannot be followed by {new}"
        self.phase = new

    def _await_proceed(self, phase: Phase, while_idle: WhileIdle) -> bool:
        action = self._driver.next_action(while_idle)
        assert isinstance(action, _core.Proceed)
        self._move(phase, Phase.SCRIPT)
        return action.replaying

    def _ballot(self) -> tuple[int, bytes]:
        return self._round.digest(), pickle.dumps(self._round.note())

    def _checked(self, commit: _core.Commit) -> Commit:
        if commit.kind != self._round.kind:
            raise _core.RoostError(
                "this replica is at another point of the program than the job; all must take the "
                "same steps, and make the same calls of once in the same order"
            )
        self.leads = commit.is_first_voter
        return Commit(commit.replicas, list(map(pickle.loads, commit.notes)), commit.sum)

    def _lend(
        self, parts: Sequence[object], offsets: list[int], addresses: list[int], sizes: list[int]
    ) -> None:
        self._lent.append(parts)
        self._participant.lend(offsets, addresses, sizes)

    def _filled(self, floats: int) -> None:
        self._driver.break_collective_if_drilled()
        self._participant.filled(floats, stream_of(self._device))
