"""Writes a replica's checkpoints in the background, and resumes from the newest whole one."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._common.options import user_path
from roost._run.checkpoints import CheckpointFolder
from roost._run.events import Checkpointed, CheckpointTrouble
from roost._run.lease import Lease, LeaseTaken
from roost._run.membership import Checkpoints, Membership
from roost._run.run_folder import is_run_folder
from roost._run.store import FolderStore
from roost.ft._checkpoints import files
from roost.ft._devices import synchronized
from roost.ft._errors import MismatchError, state_lost
from roost.ft._required_settings import RequiredSettings, by_name, known_to, without_platform
from roost.ft._session import Session
from roost.ft._state.registered import RegisteredState
from roost.ft._state.snapshot import Snapshot
from roost.ft._tensors import dense_strides

_NO_SPARE = torch.empty(0, dtype=torch.uint8)
_WORTH_RESERVING_BYTES = 8 << 20
MAX_SECONDS_BETWEEN = 15 * 60


class Checkpointer:
    session: Session
    _draft_ids: Iterator[int]

    def __init__(
        self,
        options: Checkpoints,
        membership: Membership,
        state: RegisteredState,
        settings: RequiredSettings,
    ) -> None:
        self.every = options.every
        self._run = membership.run_id if membership.supervised else None
        self._run_store = membership.store
        self._claim: Lease | None = None
        self._check_claims()
        self._folder, self._source, self.is_in_run_folder = _folders_for(options, membership)
        self._since = time.monotonic()
        self._bug: Exception | None = None
        self._keep = options.keep
        self._any_platform = options.any_platform
        self._state = state
        self._settings = settings
        self._writer: threading.Thread | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._spare = _NO_SPARE
        self._reserved = 0
        if not self.is_in_run_folder:
            self._folder.local_path.mkdir(parents=True, exist_ok=True)

    def attach(self, session: Session) -> None:
        self.session = session
        # Agreed now, since ranks that have left the job can no longer reach each other.
        self._draft_ids = itertools.count(session.all_gather(_core.random_id() >> 1)[0])

    def claim(self, job: str) -> None:
        """The processes of a job share a lease on the folder, each for as long as it lives."""
        self._claim = Lease(path := self._folder.local_path, job)
        try:
            self._claim.acquire()
        except LeaseTaken:
            raise _core.RoostError(
                f"another job keeps its checkpoints in {path}; give each its own"
            ) from None
        weakref.finalize(self, self._claim.close)

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()

    def is_overdue(self) -> bool:
        return time.monotonic() - self._since > MAX_SECONDS_BETWEEN

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def reserve(self, size: int) -> None:
        """Keeps memory for the copy, since fresh pages would hold up the step."""

        def touch() -> None:
            with contextlib.suppress(MemoryError, _core.RoostError):  # A write will report it.
                self._spare = from_dlpack(_core.prefaulted_memory(self._reserved))

        if self._writer is not None and self._writer.is_alive():
            return
        if size < _WORTH_RESERVING_BYTES:
            self._spare, self._reserved = _NO_SPARE, 0
        elif size > self._reserved:
            self._spare, self._reserved = _NO_SPARE, size + size // 64
            self._writer = threading.Thread(target=touch, name="roost-checkpoint")
            self._writer.start()

    def write(
        self, step: int, snapshot: Snapshot, is_urgent: bool, on_leaving: bool = False
    ) -> None:
        """Waits for the one before. The state must stay as it is until settle() has returned."""
        self.finish()
        self._check_claims()
        draft = self._folder.draft(step, next(self._draft_ids))
        names, parts = self._state.names_in(snapshot), synchronized(snapshot.parts())
        self._copied.clear()
        arguments = (step, draft, snapshot, parts, names, is_urgent, on_leaving)
        self._writer = threading.Thread(target=self._write, args=arguments, name="roost-checkpoint")
        self._writer.start()

    def settle(self) -> None:
        self._copied.wait()
        if self._bug is not None:
            raise self._bug

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.join()
        self.settle()

    def find_newest(self) -> Path | None:
        """That is whole. None if there is no checkpoint at all."""
        session = self.session
        for folder in filter(None, (self._folder, self._source)):
            steps = session.all_gather(folder.steps())[0]
            for index, step in enumerate(steps):
                path = folder.read(step)
                if (
                    problem := next(filter(None, session.all_gather(self._check(path))), None)
                ) is None:
                    if session.rank == 0 and folder is not self._source:
                        for damaged in steps[:index]:
                            folder.set_aside(damaged)
                    return path
                session.report(CheckpointTrouble(step, "damaged", problem))
            if steps:
                raise state_lost(f"every checkpoint in {folder.local_path} is damaged")
        return None

    def read(self, path: Path) -> tuple[bytes, list[Any]]:
        """The head and parts of a snapshot."""
        rank = self.session.rank
        return files.read_rank(path, rank, files.checked_manifest(path, rank)["tensors"])

    def is_of_another_run(self, path: Path) -> bool:
        is_source = self._source is not None and path.parent == self._source.local_path
        return is_source or not self._is_ours(path)

    def _check_claims(self) -> None:
        """Trainers go on while their controller is suspended, and its lease runs out."""
        if self._run_store is not None:
            self._run_store.check_owner()
        if self._claim is not None:
            self._claim.check()

    def _is_ours(self, path: Path) -> bool:
        """Runs may follow each other in a folder that a script names."""
        try:
            return self.is_in_run_folder or files.checked_manifest(path, 0).get("run") == self._run
        except files.Damaged:
            return False

    def _check(self, path: Path) -> str | None:
        try:
            manifest = files.checked_manifest(path, 0)
            if manifest["ranks"] == self.session.ranks:  # Each may have parameters of its own.
                manifest = files.checked_manifest(path, self.session.rank)
            if (difference := self._difference_from(manifest)) is not None:
                raise MismatchError(_core.Reason.MISMATCH, f"cannot resume {path}: {difference}")
            files.check_files(path, self.session.rank, manifest)
        except files.Damaged as damage:
            return str(damage)
        return None

    def _difference_from(self, manifest: dict[str, Any]) -> str | None:
        stored: RequiredSettings = [tuple(pair) for pair in manifest["settings"]]
        ours, theirs = known_to(stored, self._settings), stored
        if "run" in manifest:  # Without it, an optimizer's state is known only by position.
            ours, theirs = by_name(ours), by_name(theirs)
        portable = without_platform(ours, theirs), without_platform(theirs, ours)
        if (difference := _core.first_difference(*portable)) is not None or self._any_platform:
            return difference
        if (difference := _core.first_difference(ours, theirs)) is None:
            return None
        return (
            f"{difference}. To go on with other bits than an unbroken run's, give --any-platform, "
            "or Checkpoints(any_platform=True)"
        )

    def _write(
        self,
        step: int,
        draft: Path,
        snapshot: Snapshot,
        parts: list[object],
        names: list[str],
        is_urgent: bool,
        on_leaving: bool,
    ) -> None:
        session = self.session
        report = session.membership.report
        try:
            try:
                copies = _core.copy_parts(parts, self._spare)
            finally:
                self._copied.set()
            if not is_urgent:
                _take_only_idle_time()
            tensors = dict(zip(names, map(_typed, copies, snapshot.tensors), strict=True))
            facts = {
                "step": step,
                "ranks": session.ranks,
                "run": self._run,
                "settings": self._settings,
            }
            files.write_rank(draft, session.rank, facts, snapshot.head, tensors)
            self._check_claims()
            # The last rank to finish makes the checkpoint visible.
            folder = self._folder
            if files.is_whole(draft, session.ranks) and folder.publish(draft, step):
                folder.prune(self._keep, step, lambda old: self._is_ours(folder.read(old)))
                report(Checkpointed(step, on_leaving, folder.store is not folder.store.local))
        except Exception as error:
            if not isinstance(error, OSError | MemoryError | _core.RoostError):
                self._bug = error  # No later write would fare better.
            shutil.rmtree(draft, ignore_errors=True)
            report(CheckpointTrouble(step, "unwritten", str(error)))


def _folders_for(
    options: Checkpoints, membership: Membership
) -> tuple[CheckpointFolder, CheckpointFolder | None, bool]:
    """The folder to write to, another run's to begin from, and whether the first is the run's."""
    named = CheckpointFolder(FolderStore(user_path(options.folder).absolute()), "")
    own = None if membership.store is None else CheckpointFolder(membership.store)
    path = named.local_path.resolve()
    if own is not None and own.local_path.resolve() == path:
        return own, None, True
    if not is_run_folder(path.parent):
        return named, None, False
    if own is not None:
        return own, named, True
    if options.every:
        raise ValueError(
            f"{named.local_path} belongs to a run, whose checkpoints would be replaced; start "
            "the script with `roost run`, or copy that folder first"
        )
    return named, named, True


def _take_only_idle_time() -> None:
    """For this thread. A trainer that wakes displaces it at once, which no niceness brings about.

    Should that starve a write, the wait for it at the next one frees the cores.
    """
    with contextlib.suppress(OSError):  # Some sandboxes have no such policy.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _typed(copy: Any, original: torch.Tensor) -> torch.Tensor:
    if original.numel() == 0:
        return torch.empty(original.shape, dtype=original.dtype, device="cpu")
    return (
        from_dlpack(copy).view(original.dtype).as_strided(original.shape, dense_strides(original))
    )
