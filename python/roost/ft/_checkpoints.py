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
from roost._run.events import Checkpointed, CheckpointTrouble
from roost._run.lease import Lease, LeaseTaken
from roost._run.membership import Checkpoints, Membership
from roost._run.run_folder import check_mark, checkpoint_path, checkpoint_steps, is_run_folder
from roost.ft import _checkpoint_files as files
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
        self._folder = user_path(options.folder).absolute()
        self._run = membership.run_id if membership.supervised else None
        self._source: Path | None = None  # Another run's folder, which is only read.
        self._claim: Lease | None = None
        launchers = membership.directions.checkpoints
        own = None if launchers is None else Path(launchers.folder).resolve()
        mark = membership.directions.mark  # A host with a mirror does not see it.
        self._mark = mark if mark and own == (mark.parents[1] / "checkpoints").resolve() else None
        self._check_claims()
        if (named := self._folder.resolve()) != own and is_run_folder(named.parent):
            if own is None and self.every:
                raise ValueError(
                    f"{self._folder} belongs to a run, whose checkpoints would be replaced; start "
                    "the script with `roost run`, or copy that folder first"
                )
            self._source, self._folder = self._folder, own or self._folder
        self.is_in_run_folder = self._folder.resolve() == own or self._source is not None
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
            self._folder.mkdir(parents=True, exist_ok=True)

    def attach(self, session: Session) -> None:
        self.session = session
        # Agreed now, since ranks that have left the job can no longer confer.
        self._draft_ids = itertools.count(session.all_gather(_core.random_id() >> 1)[0])

    def claim(self, job: str) -> None:
        """The processes of a job share a lease on the folder, each for as long as it lives."""
        self._claim = Lease(self._folder, job)
        try:
            self._claim.acquire()
        except LeaseTaken:
            raise _core.RoostError(
                f"another job keeps its checkpoints in {self._folder}; give each its own"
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
                self._spare = from_dlpack(_core.touched_memory(self._reserved))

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
        draft = files.draft_path(self._folder, step, next(self._draft_ids))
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
            steps = session.all_gather(checkpoint_steps(folder))[0]
            for step in steps:
                path = checkpoint_path(folder, step)
                if (
                    problem := next(filter(None, session.all_gather(self._check(path))), None)
                ) is None:
                    if session.rank == 0 and folder != self._source:
                        self._set_aside(steps[: steps.index(step)])
                    return path
                session.report(CheckpointTrouble(step, "damaged", problem))
            if steps:
                raise state_lost(f"every checkpoint in {folder} is damaged")
        return None

    def read(self, path: Path) -> tuple[bytes, list[Any]]:
        """The head and parts of a snapshot."""
        rank = self.session.rank
        return files.read_rank(path, rank, files.checked_manifest(path, rank)["tensors"])

    def is_of_another_run(self, path: Path) -> bool:
        return path.parent == self._source or not self._is_ours(path)

    def _check_claims(self) -> None:
        """Trainers go on while their controller is suspended, and its lease runs out."""
        if self._mark is not None:
            check_mark(self._mark)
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

    def _set_aside(self, damaged: list[int]) -> None:
        """Their steps will be written again, and they must not count among those that are kept."""
        for step in damaged:
            path = checkpoint_path(self._folder, step)
            path.rename(path.with_name(f"damaged-{step}-{_core.random_id():016x}"))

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
            if files.publish_if_whole(draft, step, session.ranks):
                files.prune(self._folder, self._keep, step, self._is_ours)
                report(Checkpointed(step, on_leaving))
        except Exception as error:
            if not isinstance(error, OSError | MemoryError | _core.RoostError):
                self._bug = error  # No later write would fare better.
            shutil.rmtree(draft, ignore_errors=True)
            report(CheckpointTrouble(step, "unwritten", str(error)))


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
