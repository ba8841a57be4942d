"""The state of a Manager's group: what it offers to a joiner, and loads as one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._common.stderr import warn
from roost._run.events import Joined, Resumed
from roost.ft._errors import state_lost
from roost.ft._session import Session, StateCallbacks
from roost.ft._state.snapshot import Snapshot, load_snapshot

Load = Callable[[Any], object]
Save = Callable[[], Any]


class StateLock:
    """Keeps the save callbacks from running while another thread changes the state."""

    def __init__(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()
        self._changed = threading.Condition()
        self._closed_by: int | None = None
        self._reader: int | None = None

    def close(self) -> None:
        with self._changed:
            self._await(lambda: self._reader, "a joining group is still reading the state")
            self._closed_by = threading.get_ident()

    def open(self) -> None:
        with self._changed:
            self._closed_by = None
            self._changed.notify_all()

    def begin_reading(self) -> None:
        with self._changed:
            self._await(lambda: self._closed_by, "allow_state_dict_read was not called in time")
            self._reader = threading.get_ident()

    def end_reading(self) -> None:
        if self._reader is not None:
            with self._changed:
                self._reader = None
                self._changed.notify_all()

    def _await(self, holder: Callable[[], int | None], complaint: str) -> None:
        free = (None, threading.get_ident())
        if not self._changed.wait_for(lambda: holder() in free, self._seconds):
            raise TimeoutError(complaint)


class GroupState:
    """The script's callbacks may give what differs between groups, so no digests are compared."""

    session: Session

    def __init__(self, *, defers: bool, init_sync: bool, timeout: timedelta) -> None:
        self.step = 0
        self.batches = 0
        self.callbacks: dict[str, tuple[Load, Save]] = {}
        self.lock = StateLock(timeout)
        self.is_alike = init_sync
        """All groups have the same, so a joiner may take a stripe from each."""
        self._defers = defers
        self._init_sync = init_sync
        self._pending: dict[str, Any] | None = None
        self._arrival: tuple[int, list[int]] | None = None  # Bytes and donors, until announced.

    @property
    def joiners_count(self) -> bool:
        """Whether one that joins now loads before the step, so that its gradient is of use."""
        return not self._defers or self.step == 0 or self.session.participant.round == 0

    def load_pending(self) -> None:
        if self._pending is not None:
            for key, (load, _) in self.callbacks.items():
                load(self._pending[key])
            self._pending = None  # Only now, as the program may catch an error and go on.

    def report_join(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is not None:
            self.session.report(Joined(self.session.membership.replica, self.step, *arrival))

    def for_session(self) -> StateCallbacks:
        return StateCallbacks(self._snapshot, self._initialize, self._restore)

    def _snapshot(self) -> Snapshot:
        self.lock.begin_reading()
        self.load_pending()
        return self._capture()

    def _initialize(self, is_state_lost: bool) -> None:
        self.load_pending()
        if self.step > 0:
            self.session.report(Resumed(self.step, reported=self.step))
        elif is_state_lost or self.session.membership.directions.must_resume:
            raise state_lost(
                "load a checkpoint, with the Manager's own state_dict, before the first "
                "start_quorum; or start a new lighthouse to train from the beginning"
            )
        self._arrival = (0, [])

    def _restore(self, action: _core.Restore) -> None:
        # Optimizers keep the tensors that they load, and one would keep the whole transfer alive.
        parts = [from_dlpack(part).clone() for part in action.parts]
        step, self.batches, contents = load_snapshot(action.head, parts, self._capture)
        if step < self.step and self.session.rank == 0:
            warn(
                f"the job is at step {step}, so this group gives up its own state of step "
                f"{self.step}"
            )
        self.step = step
        self._pending = contents if self._init_sync or self.step > 0 else None
        if self.joiners_count:
            self.load_pending()
        size = sum(self.session.all_gather(len(action.head) + sum(part.nbytes for part in parts)))
        self._arrival = (size, action.donors)

    def _capture(self) -> Snapshot:
        contents = {key: save() for key, (_, save) in self.callbacks.items()}
        return Snapshot((self.step, self.batches, contents))
