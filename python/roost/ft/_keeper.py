"""Looks after a Replica's state: what it offers, heals from, checkpoints and resumes from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._launch.events import Joined, Resumed
from roost._launch.membership import new_run_id
from roost.ft._course import Course
from roost.ft._errors import state_lost
from roost.ft._rounds import Rounds
from roost.ft._session import Session
from roost.ft._state import RegisteredState, Snapshot

if TYPE_CHECKING:
    from roost.ft._checkpoints import Checkpointer


class Keeper:
    """The Holder of a Replica's session."""

    session: Session

    def __init__(
        self,
        state: RegisteredState,
        course: Course,
        rounds: Rounds,
        checkpointer: Checkpointer | None,
        exact_shares: int | None,
    ) -> None:
        self._state = state
        self._course = course
        self._rounds = rounds
        self._checkpointer = checkpointer
        self._exact_shares = exact_shares
        self._snapshot: Snapshot | None = None
        self._checkpoint_due = False
        self._announced = False
        self._healed: tuple[int, list[int]] = (0, [])  # Bytes and donors.
        self._restored_at = 0
        self._entries = 0
        self._size = 0
        # While the program is catching up: how to load the state again, and what that gave.
        self._loaded: tuple[Callable[[], None], Snapshot] | None = None

    def arrive(self) -> None:
        """The program has got to where the restored state was saved.

        That state has the effects of all code on the way, so any further ones are undone.
        """
        if self._loaded is not None:
            (load, loaded), self._loaded = self._loaded, None
            if not all(self.session.confer(loaded.is_same_as(self._state.snapshot()))):
                load()
                self._snapshot = None
        self._course.arrive()

    def enter(self) -> bool:
        """Waits until the next step may begin. Returns whether it is a replay."""
        self._snapshot = None
        self.write_if_due()
        self.session.participant.enter(self._rounds.keeps_state)
        replaying = self.session.await_proceed()
        self._entries += 1
        # Before the loop's body changes anything, since a joiner starts here. Otherwise only for
        # its size, once an optimizer has made its state.
        if self._rounds.keeps_state or self._entries == 2:
            self._size = self.snapshot().size
            self.session.participant.expect_snapshots_of(self._size)
        if self._checkpointer is not None:
            self._checkpointer.reserve(
                self._size if self._rounds.leads and self._entries > 1 else 0
            )
        self.announce_unless(replaying)
        return replaying

    def announce_unless(self, replaying: bool) -> None:
        if not (replaying or self._announced):
            self._announced = True
            step, replica = self._state.own["completed"], self.session.membership.replica
            replayed = step - self._restored_at
            self.session.report(Joined(replica, step, *self._healed, replayed, self._exact_shares))

    def check_unchanged(self) -> None:
        if self._snapshot is not None:
            self._state.check_unchanged(self._snapshot)

    def settle(self) -> None:
        """Waits for the copies that are made of the state, so that it may change."""
        self.session.settle()
        if self._checkpointer is not None:
            self._checkpointer.settle()
        self._snapshot = None

    def count_step(self, step: int) -> None:
        every = 0 if self._checkpointer is None else self._checkpointer.every
        self._checkpoint_due |= every > 0 and step % every == 0

    def write_if_due(self) -> None:
        if self._checkpoint_due and self._rounds.leads and self._checkpointer is not None:
            self._checkpointer.write(self._state.own["completed"], self.snapshot())
        self._checkpoint_due = False

    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = self._state.snapshot()
        return self._snapshot

    def found(self, lost: bool) -> None:
        membership, own = self.session.membership, self._state.own
        if self.session.rank == 0:
            membership.fetch_checkpoints()
        saved = None if self._checkpointer is None else self._checkpointer.read_newest()
        if saved is None and (lost or membership.directions.must_resume):
            raise state_lost("there is no checkpoint to resume from")

        def load() -> None:
            if saved is not None:
                self._state.restore(*saved)
            self._rounds.on_founding()

        self._load(load, 0, [])
        if saved is None:
            own["run_id"] = membership.run_id or self.session.confer(new_run_id())[0]
        else:
            self.session.report(Resumed(own["completed"], own.get("logged", own["completed"])))

    def restore(self, turn: _core.Restore) -> None:
        head, parts = turn.head, [from_dlpack(part) for part in turn.parts]
        size = sum(self.session.confer(len(head) + sum(part.nbytes for part in parts)))
        self._load(lambda: self._state.restore(head, parts), size, turn.donors)

    def _load(self, load: Callable[[], None], size: int, donors: list[int]) -> None:
        load()
        self._course.on_restored()
        self._loaded = (load, self._state.snapshot()) if self._course.is_catching_up else None
        self._snapshot, self._healed = None, (size, donors)
        self._restored_at = self._state.own["completed"]

    def audit(self) -> int:
        return self._rounds.audit()

    def before_exit(self, last: bool) -> None:
        checkpointer = self._checkpointer
        if checkpointer is not None and checkpointer.every and (last or self._rounds.leads):
            checkpointer.write(self._state.own["completed"], self.snapshot(), on_leaving=True)
            checkpointer.finish()
