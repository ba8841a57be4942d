"""Copies files between a controller and the hosts that do not share its run folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from roost import _core
from roost._launch.detach.journal import Entry
from roost._launch.plan import Plan
from roost._launch.staging.fingerprints import sampled_digest
from roost._launch.supervisors.base import JobMember
from roost._run.events import Checkpointed, CheckpointTrouble
from roost._run.lease import LeaseTaken
from roost._run.run_folder import (
    RunFolder,
    check_mark,
    checkpoint_path,
    checkpoint_steps,
    flush,
)
from roost.actor import ActorError, Future, SupervisionError, endpoint

if TYPE_CHECKING:
    from roost._launch.supervisors.host_actor import HostActor
    from roost._launch.supervisors.job_actor import JobActor

COPY_ERRORS = (OSError, ActorError, SupervisionError, LeaseTaken)

_BLOCK_BYTES = 4 << 20
_BLOCKS_IN_FLIGHT = 3
_ANSWER_SECONDS = 300
_MAX_OFFERS = 256  # Their takers may have died.


def _files_at(path: Path, deep: bool) -> dict[str, Path]:
    """By their names within it. That of a plain file is empty."""
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    found = sorted(path.rglob("*") if deep else path.iterdir())
    return {str(each.relative_to(path)): each for each in found if each.is_file()}


def fingerprint(path: Path) -> dict[str, str]:
    return {name: sampled_digest(file) for name, file in _files_at(path, deep=False).items()}


@dataclass
class _Offer:
    files: dict[str, BinaryIO]
    takers: int = 0


class FileServer(JobMember):
    """The files of an offer are open, so that they outlast being pruned. Takers share them."""

    def __init__(self) -> None:
        self._offers: dict[int, _Offer] = {}

    @endpoint
    def offer(self, path: Path, deep: bool) -> tuple[int, dict[str, int]]:
        """A number for the offer, and the size of each file."""
        files: dict[str, BinaryIO] = {n: f.open("rb") for n, f in _files_at(path, deep).items()}
        facts = {name: os.fstat(file.fileno()) for name, file in files.items()}
        number = hash(tuple((name, each.st_dev, each.st_ino) for name, each in facts.items()))
        offer = self._offers.pop(number, _Offer(files))
        self._offers[number] = offer  # As the newest.
        offer.takers += 1
        if offer.files is not files:
            _close(files)
        if len(self._offers) > _MAX_OFFERS:
            _close(self._offers.pop(next(iter(self._offers))).files)
        return number, {name: each.st_size for name, each in facts.items()}

    @endpoint
    def read(self, offer: int, name: str, offset: int, size: int) -> bytes:
        return os.pread(self._offers[offer].files[name].fileno(), size, offset)

    @endpoint
    def withdraw(self, number: int) -> None:
        if (offer := self._offers.get(number)) is not None:
            offer.takers -= 1
            if not offer.takers:
                _close(self._offers.pop(number).files)


def _close(files: Mapping[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()


def fetch(server: FileServer, path: Path, target: Path, scratch: Path, deep: bool = True) -> bool:
    """The target appears whole or not at all. False if the server has nothing at the path."""
    offer, sizes = server.offer.call_one(path, deep).get(_ANSWER_SECONDS)
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as drafts:
            draft = Path(drafts, "draft")
            for name, size in sizes.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                _copy(server, offer, name, size, draft / name)
            if sizes:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(target)
                flush(target, target.parent)
    finally:
        server.withdraw.call_one(offer)  # Unlike a broadcast, it may be lost from any thread.
    return bool(sizes)


def _copy(server: FileServer, offer: int, name: str, size: int, target: Path) -> None:
    asking = (
        server.read.call_one(offer, name, offset, min(_BLOCK_BYTES, size - offset))
        for offset in range(0, size, _BLOCK_BYTES)
    )
    blocks: deque[Future[bytes]] = deque(itertools.islice(asking, _BLOCKS_IN_FLIGHT))
    with target.open("xb") as copy:
        while blocks:
            copy.write(blocks.popleft().get(_ANSWER_SECONDS))
            blocks.extend(itertools.islice(asking, 1))
        if copy.tell() != size:
            raise OSError(f"{name or target.name} changed while it was being copied")
    flush(target)


class Depot(FileServer):
    """In the controller: the run folder, for the hosts that have a mirror."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._views = _core.FolderRegister(bytes(plan.folder.views))
        self._fingerprints: dict[Path, dict[str, str]] = {}

    @endpoint
    def fingerprint(self, path: Path) -> dict[str, str]:
        if path not in self._fingerprints:
            self._fingerprints[path] = fingerprint(path)
        return self._fingerprints[path]

    @endpoint
    def checkpoints(self) -> list[int]:
        return checkpoint_steps(self._plan.folder.checkpoints)

    @endpoint
    def load_view(self) -> tuple[int, bytes]:
        return self._views.load()

    @endpoint
    def swap_view(self, expected: int, view: bytes) -> bool:
        return self._views.compare_and_swap(expected, view)


class DepotRegister:
    """The run folder's view store, for a lighthouse that does not see it. Any thread."""

    def __init__(self, depot: Depot) -> None:
        self._depot = depot

    def load(self) -> tuple[int, bytes]:
        return self._depot.load_view.call_one().get(_ANSWER_SECONDS)

    def compare_and_swap(self, expected: int, view: bytes) -> bool:
        return self._depot.swap_view.call_one(expected, view).get(_ANSWER_SECONDS)


def fetch_checkpoints(depot: Depot, original: RunFolder, mirror: RunFolder) -> None:
    for step in depot.checkpoints.call_one().get(_ANSWER_SECONDS):
        if not (target := checkpoint_path(mirror.checkpoints, step)).exists():
            fetch(depot, checkpoint_path(original.checkpoints, step), target, mirror.work)


class Courier(JobMember):
    """In the controller: holds back word of a mirror's files until they are in the run folder."""

    def __init__(self, plan: Plan, job: JobActor) -> None:
        self._folder, self._keep = plan.folder, plan.settings.keep_checkpoints
        self._job, self._mark = job, plan.directions.mark

    @endpoint
    def bring(self, entry: Entry, host: FileServer, mirror: RunFolder) -> None:
        message = entry.message
        if isinstance(message, Checkpointed):
            try:
                self._bring_checkpoint(message.step, host, mirror)
            except COPY_ERRORS as error:
                cause = f"it could not be copied to the run folder: {error}"
                message = CheckpointTrouble(message.step, "unwritten", cause)
        self._job.hear_brought.broadcast(entry._replace(message=message))

    @endpoint
    def conclude(self, mirrors: Sequence[tuple[HostActor, RunFolder]]) -> str:
        """Returns after all that was to be brought. It says which saved results it did not get."""
        troubles = []
        for host, mirror in mirrors:
            try:
                for path in host.list_saved.call_one().get(_ANSWER_SECONDS):
                    self._bring_saved(host, path, self._folder.root / path.relative_to(mirror.root))
            except COPY_ERRORS as error:
                troubles.append(
                    f"a host has not handed over what was saved in {mirror.root}, and keeps it in "
                    f"roost-saved-* ({error})"
                )
        return "; ".join(troubles)

    def _bring_saved(self, host: HostActor, path: Path, target: Path) -> None:
        if not target.exists():  # Another host may have saved the model too.
            fetch(host, path, target, self._folder.work)
        with contextlib.suppress(*COPY_ERRORS):
            host.discard_saved.call_one(path).get(_ANSWER_SECONDS)

    def _bring_checkpoint(self, step: int, host: FileServer, mirror: RunFolder) -> None:
        folder = self._folder.checkpoints
        fresh = self._folder.work / "checkpoint"
        assert self._mark is not None
        check_mark(self._mark)
        shutil.rmtree(fresh, ignore_errors=True)
        if not fetch(host, checkpoint_path(mirror.checkpoints, step), fresh, self._folder.work):
            return  # A newer one has taken its place, or the script keeps its own elsewhere.
        check_mark(self._mark)
        self._discard(checkpoint_path(folder, step))  # It is damaged, or this very one.
        fresh.rename(checkpoint_path(folder, step))
        flush(folder)
        for old in [each for each in checkpoint_steps(folder) if each <= step][self._keep :]:
            self._discard(checkpoint_path(folder, old))

    def _discard(self, checkpoint: Path) -> None:
        if checkpoint.exists():
            with tempfile.TemporaryDirectory(dir=self._folder.work) as refuse:
                checkpoint.rename(Path(refuse, "old"))
