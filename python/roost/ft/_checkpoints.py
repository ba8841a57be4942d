"""Writes a replica's checkpoints in the background, and resumes from the newest whole one."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._launch.events import Checkpointed, CheckpointTrouble
from roost._launch.lease import Lease, LeaseTaken
from roost._launch.membership import Checkpoints
from roost._launch.run_folder import checkpoint_path, checkpoint_steps
from roost.ft import _checkpoint_files as files
from roost.ft._devices import settled
from roost.ft._errors import MismatchError, state_lost
from roost.ft._joining import Terms, known_to, without_platform
from roost.ft._session import Session
from roost.ft._state import RegisteredState, Snapshot
from roost.ft._tensors import dense_strides

_NO_SPARE = torch.empty(0, dtype=torch.uint8)
_WORTH_RESERVING_BYTES = 8 << 20


class Checkpointer:
    session: Session
    _draft_ids: Iterator[int]

    def __init__(self, options: Checkpoints, state: RegisteredState, settings: Terms) -> None:
        self.every = options.every
        self._folder = Path(options.folder).absolute()
        self._keep = options.keep
        self._any_platform = options.any_platform
        self._state = state
        self._settings = settings
        self._writer: threading.Thread | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._claim: Lease | None = None
        self._spare = _NO_SPARE
        self._reserved = 0
        self._folder.mkdir(parents=True, exist_ok=True)

    def attach(self, session: Session) -> None:
        self.session = session
        # Agreed now, since ranks that have left the job can no longer confer.
        self._draft_ids = itertools.count(session.confer(_core.random_id() >> 1)[0])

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

    def reserve(self, size: int) -> None:
        """Keeps memory for the copy, since fresh pages would hold up the step."""

        def touch() -> None:
            with contextlib.suppress(MemoryError, _core.RoostError):  # A write will report it.
                self._spare = from_dlpack(_core.touched_memory(self._reserved))

        if self._writer is not None and self._writer.is_alive():
            return
        if size < _WORTH_RESERVING_BYTES or not self.every:
            self._spare, self._reserved = _NO_SPARE, 0
        elif size > self._reserved:
            self._spare, self._reserved = _NO_SPARE, size + size // 64
            self._writer = threading.Thread(target=touch, name="roost-checkpoint")
            self._writer.start()

    def write(self, step: int, snapshot: Snapshot, on_leaving: bool = False) -> None:
        """Waits for the one before. The state must stay as it is until settle() has returned."""
        self.finish()
        draft = files.draft_path(self._folder, step, next(self._draft_ids))
        names, parts = self._state.names_in(snapshot), settled(snapshot.parts())
        self._copied.clear()
        arguments = (step, draft, snapshot, parts, names, on_leaving)
        self._writer = threading.Thread(target=self._write, args=arguments, name="roost-checkpoint")
        self._writer.start()

    def settle(self) -> None:
        self._copied.wait()

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def read_newest(self) -> tuple[bytes, list[Any]] | None:
        """The head and parts of a snapshot. None if there is no checkpoint at all."""
        session = self.session
        steps = session.confer(checkpoint_steps(self._folder))[0]
        for step in steps:
            path = checkpoint_path(self._folder, step)
            manifest, problem = self._check(path)
            problem = next(filter(None, session.confer(problem)), None)
            if problem is None:
                if session.rank == 0:
                    self._set_aside(steps[: steps.index(step)])
                return files.read_rank(path, session.rank, manifest["tensors"])
            session.report(CheckpointTrouble(step, "damaged", problem))
        if steps:
            raise state_lost(f"every checkpoint in {self._folder} is damaged")
        return None

    def _check(self, path: Path) -> tuple[dict[str, Any], str | None]:
        try:
            stored = files.checked_manifest(path, 0)["settings"]
            if (difference := self._difference_from([tuple(pair) for pair in stored])) is not None:
                raise MismatchError(_core.Reason.MISMATCH, f"cannot resume {path}: {difference}")
            manifest = files.checked_manifest(path, self.session.rank)
            files.check_files(path, self.session.rank, manifest)
        except files.Damaged as damage:
            return {}, str(damage)
        return manifest, None

    def _difference_from(self, stored: Terms) -> str | None:
        ours, theirs = known_to(stored, self._settings), stored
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
        on_leaving: bool,
    ) -> None:
        session = self.session
        report = session.membership.report
        try:
            try:
                copies = _core.copy_parts(parts, self._spare)
            finally:
                self._copied.set()
            _take_only_idle_time()
            tensors = dict(zip(names, map(_typed, copies, snapshot.tensors), strict=True))
            facts = {"step": step, "ranks": session.ranks, "settings": self._settings}
            files.write_rank(draft, session.rank, facts, snapshot.head, tensors)
            if files.publish_if_whole(draft, step, session.ranks):
                files.prune(self._folder, self._keep, before_step=step)
                report(Checkpointed(step, on_leaving))
        except (OSError, MemoryError, _core.RoostError) as error:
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
