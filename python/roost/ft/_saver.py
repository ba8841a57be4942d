"""Decides when a replica's state is snapshotted, compared with its peers' and checkpointed."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from roost.ft._checks.checks import CHANGED_IN_SHARES
from roost.ft._session import Session
from roost.ft._state.registered import RegisteredState
from roost.ft._state.snapshot import Snapshot, Versions
from roost.ft._sync.comparison import compare, witness_agrees
from roost.ft._sync.method import SyncMethod

if TYPE_CHECKING:
    from roost.ft._checkpoints.checkpointer import Checkpointer

# A script may call once at every step, and then mostly does not save.
_STEPS_BETWEEN_COMPARISONS_FOR_ONCE = 10
# Without a reader, a snapshot shows only whether the state has grown, and can still be pickled.
_STEPS_BETWEEN_SNAPSHOTS = 1000
_FIRST_SNAPSHOTS = 3


class Saver:
    """Nothing is saved before the replicas have compared it.

    A step has at most one snapshot, from its top, which serves healing peers and the checkpoint.
    It aliases the state and is copied in the background, so the state must not change until
    `wait_for_copies` returns. The steps without a snapshot check that for the last one's tensors,
    and take a new one if any of those has been replaced.
    """

    def __init__(
        self,
        session: Session,
        state: RegisteredState,
        sync: SyncMethod,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._session = session
        self._state = state
        self._internal = state.internal
        self._sync = sync
        self._writer = checkpointer if checkpointer is not None and checkpointer.every else None
        self._snapshot: Snapshot | None = None
        self._snapshot_size = 0
        self._watched: list[weakref.ref[torch.Tensor]] = []  # What the last snapshot aliased.
        self._versions = Versions([])
        self._steps_entered = 0
        self._floats = sync.floats
        self._is_checkpoint_due = False
        self._is_comparison_due = False
        self._may_leave = False
        self._checkpointed_at = 0
        sync.wants_checkpoint = self._wants_checkpoint
        sync.check_unchanged = self.check_unchanged

    @property
    def checkpoint_every(self) -> int:
        return 0 if self._writer is None else self._writer.every

    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = self._state.snapshot()
        return self._snapshot

    def drop_snapshot(self) -> None:
        self._snapshot, self._versions = None, Versions([])

    def wait_for_copies(self) -> None:
        self._session.wait_for_donation()
        if self._writer is not None:
            self._writer.settle()
        self.drop_snapshot()

    def check_unchanged(self) -> None:
        """Called before the step commits, so that a mistake shows at once and not at a fault."""
        if (tensor := self._versions.first_changed()) is not None:
            raise RuntimeError(CHANGED_IN_SHARES.format(self._state.label_of(tensor)))

    def ignore_changes(self) -> None:
        """Reading the state can raise a tensor's version, by an optimizer's dummy step."""
        self._versions.ignore_changes()

    def compare_if_due(self) -> None:
        """Called before a step is entered, and before any round that only some replicas begin."""
        session, sync = self._session, self._sync
        is_overdue = self._writer is not None and self._writer.is_overdue()
        leaves_last = session.membership.asked_to_leave and session.count_voters() <= 1
        gathered = session.all_gather((sync.is_checkpoint_wanted, is_overdue, leaves_last))
        is_wanted, is_overdue, leaves_last = map(any, zip(*gathered, strict=True))
        self._is_checkpoint_due |= is_wanted
        is_routine = sync.is_every_step and not (self._is_comparison_due or is_wanted)
        if is_routine and self._is_checkpoint_due:
            turn = self._internal["completed"] // max(self.checkpoint_every, 1)
            if witness_agrees(session, sync, turn):
                self._may_leave = leaves_last
                return
        if self._is_comparison_due or self._is_checkpoint_due:
            self._compare()
        # Under DiLoCo the next sync may be far off, and until then the weights are this one's own.
        self._is_checkpoint_due |= is_overdue and not sync.is_every_step
        # A replica that leaves has first asked the others for a comparison, unless it is the last.
        self._may_leave = leaves_last or self._is_checkpoint_due

    def before_entry(self) -> None:
        """Writes a checkpoint that is due, or leaves the job, which writes one too."""
        session, membership = self._session, self._session.membership
        self.drop_snapshot()
        may_leave, self._may_leave = membership.defers_leaving and self._may_leave, False
        if may_leave and any(session.all_gather(membership.asked_to_leave)):
            session.participant.ask_to_leave()
        else:
            self._write_if_due()

    def after_entry(self) -> None:
        session, sync, writer = self._session, self._sync, self._writer
        self._steps_entered += 1
        session.membership.defers_leaving = writer is not None and sync.is_every_step
        count = self._steps_entered
        is_due = count <= _FIRST_SNAPSHOTS or count % _STEPS_BETWEEN_SNAPSHOTS == 0
        watched = [tensor for each in self._watched if (tensor := each()) is not None]
        # After a parameter has been unfrozen, the optimizer has more state.
        has_changed = self._floats != sync.floats or (
            sync.is_every_step and len(watched) < len(self._watched)
        )
        if is_due or self._snapshot is not None or has_changed:
            self._floats = sync.floats
            snapshot = self.snapshot()
            self._snapshot_size = snapshot.size
            session.participant.expect_snapshots_of(snapshot.size)
            watched = self._state.aliased_by(snapshot)
            self._watched = list(map(weakref.ref, watched))
        if sync.is_every_step or self._snapshot is not None:
            self._versions = Versions(watched)
        if writer is not None:
            writer.reserve(self._snapshot_size if sync.leads and self._steps_entered > 1 else 0)

    def after_commit(self, step: int) -> None:
        def is_due(period: int) -> bool:
            return period > 0 and step % period == 0

        self._is_checkpoint_due |= is_due(self._internal.get("checkpoint_every", 0))
        if self._sync.is_every_step:
            is_hashed = is_due(self._internal.get("hash_every", 0))
            self._is_comparison_due = is_hashed or self._state.is_early(step)

    def before_once(self, is_last_step: bool) -> None:
        """Called inside a loop, after a step's commit. The function may save the weights."""
        completed = self._internal["completed"]
        since = completed - self._internal.get("compared_for_once", 0)
        if is_last_step or since >= _STEPS_BETWEEN_COMPARISONS_FOR_ONCE:
            self._internal["compared_for_once"] = completed
            compare(self._session, self._sync, self._state)

    def end_loop(self, is_early: bool) -> None:
        """Writes a last checkpoint, since the script may save its result next, and fail to.

        After a loop that has ended early that takes a launcher. Without one, nothing would tell
        whether the script is run again to save the result, or to go on.
        """
        self.drop_snapshot()
        self._compare()
        is_new = self._internal["completed"] > self._checkpointed_at
        self._is_checkpoint_due = is_new and (self._session.membership.supervised or not is_early)
        self._write_if_due(is_urgent=True)
        self.wait_for_copies()

    def before_exit(self, is_last: bool) -> None:
        step, leads = self._internal["completed"], is_last or self._sync.leads
        if self._writer is not None and self._session.membership.is_to_write(step, leads):
            self._writer.write(step, self.snapshot(), True, on_leaving=True)
            self._writer.finish()

    def on_loaded(self, is_resumed: bool) -> None:
        self.drop_snapshot()
        self._steps_entered = 0
        self._is_checkpoint_due = self._is_comparison_due = False
        self._sync.is_checkpoint_wanted = False
        self._checkpointed_at = self._internal["completed"] if is_resumed else 0

    def _wants_checkpoint(self) -> bool:
        is_leaving = self._session.membership.asked_to_leave
        return self._writer is not None and (is_leaving or self._writer.is_overdue())

    def _compare(self) -> None:
        self._is_comparison_due = self._sync.is_checkpoint_wanted = False
        if self._state.is_early(self._internal["completed"]):
            self._state.check_picklable()
        compare(self._session, self._sync, self._state)

    def _write_if_due(self, is_urgent: bool = False) -> None:
        is_due, self._is_checkpoint_due = self._is_checkpoint_due, False
        if self._writer is None or not is_due:
            return
        self._checkpointed_at = self._internal["completed"]
        self._writer.restart_clock()
        if self._sync.leads:
            self._session.membership.flush_reports()  # The log needs all steps that it is to hold.
            self._writer.write(self._checkpointed_at, self.snapshot(), is_urgent)
