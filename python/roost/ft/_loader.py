"""Gives a new process the job's state, from its peers or from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._run.events import Joined, Resumed
from roost._run.membership import new_run_id
from roost.ft._errors import state_lost
from roost.ft._saver import Saver
from roost.ft._session import Session
from roost.ft._state.changes import watch_all
from roost.ft._state.edits import ChangesBetweenLoops
from roost.ft._state.loop_history import LoopHistory
from roost.ft._state.registered import RegisteredState
from roost.ft._state.restore import restore
from roost.ft._sync.method import SyncMethod

if TYPE_CHECKING:
    from roost.ft._checkpoints.checkpointer import Checkpointer


class _Reload(NamedTuple):
    load: Callable[[], None]
    is_needed: Callable[[], bool]


class Loader:
    """The state is loaded inside `Replica(...)`, but belongs to a later line of the script.

    So the script *catches up*: it runs through the loops that are over, which are empty now, and
    through the code between them. The state already has that code's effects. If the code has
    changed the state once more, it is loaded again when the script arrives.
    """

    def __init__(
        self,
        session: Session,
        state: RegisteredState,
        history: LoopHistory,
        sync: SyncMethod,
        saver: Saver,
        checkpointer: Checkpointer | None,
        exact_shares: int | None,
    ) -> None:
        self._session = session
        self._state = state
        self._internal = state.internal
        self._history = history
        self._sync = sync
        self._saver = saver
        self._checkpointer = checkpointer
        self._exact_shares = exact_shares
        self._has_reported_join = False
        self._healed_bytes = 0
        self._donors: list[int] = []
        self._loaded_at = 0
        self._reload: _Reload | None = None  # While the script is catching up.
        self._between_loops = ChangesBetweenLoops(state.internal, state.hyperparameters())
        self._resumed_scheduler_steps: list[int] | None = None

    def initialize(self, is_state_lost: bool) -> None:
        """Starts the job from the newest checkpoint, or else from the state as it is."""
        session, internal, checkpointer = self._session, self._internal, self._checkpointer
        if session.rank == 0:
            session.membership.fetch_checkpoints()
        saved = None if checkpointer is None else checkpointer.find_newest()
        if saved is None and is_state_lost and not self._saver.checkpoint_every:
            raise state_lost("checkpoints are off")

        def fill() -> None:
            if saved is not None and checkpointer is not None:
                restore(self._state, *checkpointer.read(saved))
                if checkpointer.is_of_another_run(saved):
                    internal["last_step"], self._history.has_broken = None, False
            internal["resumed_at"] = internal["completed"]
            internal["checkpoint_every"] = self._saver.checkpoint_every
            self._sync.on_initialized()

        self._healed_bytes, self._donors = 0, []
        self._load(fill)
        if saved is None:
            internal["run_id"] = session.membership.run_id or session.all_gather(new_run_id())[0]
        if saved is not None or is_state_lost or session.membership.directions.must_resume:
            completed = internal["completed"]
            session.report(Resumed(completed, internal.get("logged", completed)))

    def heal(self, action: _core.Restore) -> None:
        head, parts = action.head, [from_dlpack(part) for part in action.parts]
        size = len(head) + sum(part.nbytes for part in parts)
        self._healed_bytes, self._donors = sum(self._session.all_gather(size)), action.donors
        self._load(lambda: restore(self._state, head, parts, from_peers=True))

    def report_join(self) -> None:
        """Called whenever the replica takes part in a step. Only the first call counts."""
        if not self._has_reported_join:
            self._has_reported_join = True
            step, replica = self._internal["completed"], self._session.membership.replica
            healing = self._healed_bytes, self._donors, step - self._loaded_at
            method = self._exact_shares, not self._sync.is_every_step
            self._session.report(Joined(replica, step, *healing, *method))

    def before_loop(self) -> None:
        """Also called before a call of `once` outside the loops."""
        if not self._history.is_catching_up:
            self._between_loops.record(self._state.hyperparameters())
        elif self._resumed_scheduler_steps == self._state.scheduler_steps():
            self._between_loops.refuse_new_ones(self._state.hyperparameters())

    def after_loop(self) -> None:
        self._between_loops.begin(self._state.hyperparameters())

    def arrive(self) -> None:
        """The script has reached the place where the loaded state was saved."""
        if self._reload is not None:
            (load, is_needed), self._reload = self._reload, None
            self._state.optimizers.accept_new_groups(True)
            if any(self._session.all_gather(is_needed())):
                del is_needed  # It may hold the old tensors.
                load()
                self._saver.drop_snapshot()
        self._history.arrive()

    def _load(self, fill: Callable[[], None]) -> None:
        state = self._state

        def load() -> None:
            state.optimizers.accept_new_groups(True)
            fill()
            self._sync.on_restored()

        load()
        self._history.on_restored()
        self._reload, self._loaded_at = None, self._internal["completed"]
        is_resumed = self._internal.get("resumed_at") == self._loaded_at
        self._saver.on_loaded(is_resumed)
        self.after_loop()
        if self._history.is_catching_up:
            self._resumed_scheduler_steps = state.scheduler_steps() if is_resumed else None
            self._reload = _Reload(load, watch_all(state, in_full=is_resumed))
            state.optimizers.accept_new_groups(False)
