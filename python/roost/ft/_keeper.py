"""Looks after a Replica's state: what it offers, heals from, checkpoints and resumes from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._run.events import Joined, Resumed
from roost._run.membership import new_run_id
from roost.ft._checks import CHANGED_IN_SHARES
from roost.ft._comparison import compare
from roost.ft._course import Course
from roost.ft._errors import state_lost
from roost.ft._hyperparameters import ChangesBetweenLoops
from roost.ft._rounds import Rounds
from roost.ft._session import Session
from roost.ft._snapshot import Snapshot
from roost.ft._state import RegisteredState

if TYPE_CHECKING:
    from roost.ft._checkpoints import Checkpointer

# A script may call once at every step, and then mostly does not save.
_STEPS_BETWEEN_COMPARISONS_FOR_ONCE = 10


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
        self._own = state.own
        self._course = course
        self._rounds = rounds
        self._checkpointer = checkpointer
        self._exact_shares = exact_shares
        self._writer = checkpointer if checkpointer is not None and checkpointer.every else None
        self._snapshot: Snapshot | None = None
        self._checkpoint_due = False
        self._comparison_due = False
        self._may_leave = False
        self._checkpointed_at = 0
        self._announced = False
        self._healed: tuple[int, list[int]] = (0, [])  # Bytes and donors.
        self._restored_at = 0
        self._entries = 0
        self._size = 0
        # While the program is catching up: how to load the state again, and whether it must.
        self._loaded: tuple[Callable[[], None], Callable[[], bool]] | None = None
        self._between_loops = ChangesBetweenLoops(state.own, state.settings())
        self._resumed_schedules: list[int] | None = None
        rounds.wants_checkpoint = self._wants_checkpoint

    def before_loop(self) -> None:
        """Or before a call of once outside the loops."""
        if not self._course.is_catching_up:
            self._between_loops.record(self._state.settings())
        elif self._resumed_schedules == self._state.scheduled_steps():
            self._between_loops.refuse_new_ones(self._state.settings())

    def after_loop(self) -> None:
        self._between_loops.begin(self._state.settings())

    def arrive(self) -> None:
        """The program has got to where the restored state was saved.

        That state has the effects of all code on the way, so any further ones are undone.
        """
        if self._loaded is not None:
            (load, has_changed), self._loaded = self._loaded, None
            self._state.optimizers.accept_new_groups(True)
            if any(self.session.confer(has_changed())):
                del has_changed  # It may hold the old tensors.
                load()
                self._snapshot = None
        self._course.arrive()

    def compare_if_due(self) -> None:
        """Before `enter`, and before any round that only some replicas may begin."""
        session, rounds = self.session, self._rounds
        is_overdue = self._writer is not None and self._writer.is_overdue()
        is_alone = session.membership.asked_to_leave and len(session.participant.seats()[1]) <= 1
        said = session.confer((rounds.is_checkpoint_wanted, is_overdue, is_alone))
        is_wanted, is_overdue, is_alone = map(any, zip(*said, strict=True))
        self._checkpoint_due |= is_wanted
        if self._comparison_due or self._checkpoint_due:
            self._compare()
        # The next sync may be far off, and until then the weights are this replica's own.
        self._checkpoint_due |= is_overdue and not rounds.keeps_state
        # Unless it is alone, one that leaves has first asked the others for a comparison.
        self._may_leave = is_alone or self._checkpoint_due

    def enter(self) -> bool:
        """Waits until the next step may begin. Returns whether it is a replay."""
        session, writer = self.session, self._writer
        self._snapshot = None
        self._write_or_leave()
        session.participant.enter(self._rounds.keeps_state)
        replaying = session.await_proceed()
        self._entries += 1
        session.membership.defers_leaving = writer is not None and self._rounds.keeps_state
        # Before the loop's body changes anything, since a joiner starts here. Otherwise only for
        # its size, once an optimizer has made its state.
        if self._rounds.keeps_state or self._entries == 2:
            self._size = self.snapshot().size
            session.participant.expect_snapshots_of(self._size)
        if writer is not None:
            writer.reserve(self._size if self._rounds.leads and self._entries > 1 else 0)
        self.announce_unless(replaying)
        return replaying

    def end_loop(self, is_early: bool) -> None:
        """The script may save the result next, and may fail to.

        Without a launcher, nothing would tell whether a script that had ended its loop early is
        run again to save that result, or to go on.
        """
        self._snapshot = None
        self._compare()
        is_new = self._own["completed"] > self._checkpointed_at
        self._checkpoint_due = is_new and (self.session.membership.supervised or not is_early)
        self._write_if_due(is_urgent=True)
        self.settle()

    def before_once(self, is_last_step: bool) -> None:
        """Inside a loop, after a step's commit."""
        since = self._own["completed"] - self._own.get("compared_for_once", 0)
        if is_last_step or since >= _STEPS_BETWEEN_COMPARISONS_FOR_ONCE:
            self._own["compared_for_once"] = self._own["completed"]
            compare(self.session, self._rounds, self._state.unsteady)

    def announce_unless(self, replaying: bool) -> None:
        if not (replaying or self._announced):
            self._announced = True
            step, replica = self._own["completed"], self.session.membership.replica
            replayed = step - self._restored_at
            kind = self._exact_shares, not self._rounds.keeps_state
            self.session.report(Joined(replica, step, *self._healed, replayed, *kind))

    def check_unchanged(self) -> None:
        """Call before the step commits, so that a mistake shows at once and not at a fault."""
        if self._snapshot is not None and (tensor := self._snapshot.changed()) is not None:
            raise RuntimeError(CHANGED_IN_SHARES.format(self._state.label_of(tensor)))

    def excuse_changes(self) -> None:
        if self._snapshot is not None:
            self._snapshot.note_versions()

    def settle(self) -> None:
        """Waits for the copies that are made of the state, so that it may change."""
        self.session.settle()
        if self._writer is not None:
            self._writer.settle()
        self._snapshot = None

    def count_step(self, step: int) -> None:
        def is_due(period: str) -> bool:  # By the founder's, since all must take the same rounds.
            return bool(self._own.get(period) and step % self._own[period] == 0)

        self._checkpoint_due |= is_due("checkpoint_every")
        if self._rounds.keeps_state:
            self._comparison_due = is_due("hash_every") or self._state.is_early(step)

    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = self._state.snapshot()
        return self._snapshot

    def found(self, lost: bool) -> None:
        membership, own, checkpointer = self.session.membership, self._own, self._checkpointer
        if self.session.rank == 0:
            membership.fetch_checkpoints()
        saved = None if checkpointer is None else checkpointer.find_newest()
        if saved is None and lost and self._writer is None:
            raise state_lost("checkpoints are off")

        def load() -> None:
            if saved is not None and checkpointer is not None:
                self._state.restore(*checkpointer.read(saved))
                if checkpointer.is_of_another_run(saved):
                    own["last_step"], self._course.has_broken = None, False
            every = 0 if self._writer is None else self._writer.every
            own.update(resumed_at=own["completed"], checkpoint_every=every)
            self._rounds.on_founding()

        self._load(load, 0, [])
        if saved is None:
            own["run_id"] = membership.run_id or self.session.confer(new_run_id())[0]
        if saved is not None or lost or membership.directions.must_resume:
            self.session.report(Resumed(own["completed"], own.get("logged", own["completed"])))

    def restore(self, turn: _core.Restore) -> None:
        head, parts = turn.head, [from_dlpack(part) for part in turn.parts]
        size = sum(self.session.confer(len(head) + sum(part.nbytes for part in parts)))
        self._load(lambda: self._state.restore(head, parts, from_peers=True), size, turn.donors)

    def audit(self) -> int:
        return self._rounds.audit()

    def before_exit(self, last: bool) -> None:
        step, leads = self._own["completed"], last or self._rounds.leads
        if self._writer is not None and self.session.membership.is_to_write(step, leads):
            self._writer.write(step, self.snapshot(), True, on_leaving=True)
            self._writer.finish()

    def _load(self, fill: Callable[[], None], size: int, donors: list[int]) -> None:
        def load() -> None:
            self._state.optimizers.accept_new_groups(True)
            fill()
            self._rounds.on_restored()

        load()
        state, completed = self._state, self._own["completed"]
        self._course.on_restored()
        self._loaded = self._snapshot = None
        self._healed, self._restored_at = (size, donors), completed
        self._checkpoint_due = self._comparison_due = self._rounds.is_checkpoint_wanted = False
        is_resumed = self._own.get("resumed_at") == completed
        self._checkpointed_at = completed if is_resumed else 0
        self.after_loop()
        if self._course.is_catching_up:
            self._resumed_schedules = state.scheduled_steps() if is_resumed else None
            self._loaded = (load, state.watch(in_full=is_resumed))
            state.optimizers.accept_new_groups(False)

    def _wants_checkpoint(self) -> bool:
        asked = self.session.membership.asked_to_leave
        return self._writer is not None and (asked or self._writer.is_overdue())

    def _write_or_leave(self) -> None:
        session, membership = self.session, self.session.membership
        may_leave, self._may_leave = membership.defers_leaving and self._may_leave, False
        if may_leave and any(session.confer(membership.asked_to_leave)):
            session.participant.ask_to_leave()
        else:
            self._write_if_due()

    def _compare(self) -> None:
        self._comparison_due = self._rounds.is_checkpoint_wanted = False
        if self._state.is_early(self._own["completed"]):
            self._state.try_shipping()
        compare(self.session, self._rounds, self._state.unsteady)

    def _write_if_due(self, is_urgent: bool = False) -> None:
        is_due, self._checkpoint_due = self._checkpoint_due, False
        if self._writer is None or not is_due:
            return
        self._checkpointed_at = self._own["completed"]
        self._writer.restart_clock()
        if self._rounds.leads:
            self._writer.write(self._checkpointed_at, self.snapshot(), is_urgent)
