"""The controller's run folder, for a host that does not see it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from roost._run.checkpoints import CheckpointFolder, step_in
from roost._run.store import FolderStore, Store, draft_name, fsync
from roost.actor import Actor, ActorError, Future, SupervisionError, endpoint

T = TypeVar("T")

_BLOCK_BYTES = 4 << 20
_BLOCKS_IN_FLIGHT = 3
_ANSWER_SECONDS = 300
_ABANDONED_SECONDS = 2 * _ANSWER_SECONDS
_DRAFTS = "work/drafts"
_UNSENT = "work/unsent"  # Has an empty file for each key that `flush` has yet to send.


def files_in(path: Path, deep: bool = True) -> dict[str, Path]:
    """By their names within it. The name of a plain file is empty."""
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    found = sorted(path.rglob("*") if deep else path.iterdir())
    return {str(each.relative_to(path)): each for each in found if each.is_file()}


def _sizes_of(files: Mapping[str, Path]) -> dict[str, int]:
    return {name: file.stat().st_size for name, file in files.items()}


def _checked(key: str) -> str:
    if Path(key).is_absolute() or ".." in Path(key).parts:
        raise PermissionError(f"{key} is not in the run folder")
    return key


class StoreServer(Actor):
    """In the controller: serves the run folder, and under further keys a program's inputs."""

    def __init__(self, store: FolderStore, inputs: Mapping[str, Path], keep: int) -> None:
        self._store, self._inputs, self._keep = store, inputs, keep
        self._last_written: dict[str, float] = {}  # For each draft.

    @endpoint
    def file_sizes(self, key: str) -> dict[str, int]:
        return _sizes_of(files_in(self._path(key), deep=key not in self._inputs))

    @endpoint
    def read_block(self, key: str, name: str, offset: int) -> bytes:
        with (self._path(key) / _checked(name)).open("rb") as file:
            return os.pread(file.fileno(), _BLOCK_BYTES, offset)

    @endpoint
    def write_block(self, draft: str, name: str, offset: int, block: bytes) -> None:
        self._store.check_owner()
        if draft not in self._last_written:
            self._remove_abandoned_drafts()
        self._last_written[draft] = time.monotonic()
        path = self._path(draft) / _checked(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(block)

    @endpoint
    def publish(self, draft: str, key: str, sizes: Mapping[str, int]) -> None:
        """It replaces what the key had, which is the same, or older, or damaged."""
        path, old, aside = self._path(draft), self._path(key), f"{_DRAFTS}/{draft_name()}"
        if _sizes_of(files_in(path)) != sizes:
            raise OSError(f"the upload of {key} stood still for so long that it was given up")
        fsync(*path.rglob("*"))
        if old.is_dir():  # Removing it takes long, and must not come before the new one is there.
            self._store.write(aside, old)
        self._store.write(key, path)
        self._store.remove(aside)
        # Only here is it known which checkpoints have arrived, and so which may go.
        if (step := step_in(key)) is not None:
            CheckpointFolder(self._store).prune(self._keep, step, lambda each: each <= step)

    @endpoint
    def names(self, key: str) -> list[str]:
        return self._store.list(_checked(key))

    @endpoint
    def remove(self, key: str) -> None:
        self._store.remove(_checked(key))

    @endpoint
    def load(self, key: str) -> tuple[int, bytes]:
        return self._store.load(_checked(key))

    @endpoint
    def compare_and_swap(self, key: str, expected: int, content: bytes) -> bool:
        return self._store.compare_and_swap(_checked(key), expected, content)

    def _path(self, key: str) -> Path:
        return self._inputs.get(key) or self._store.read(_checked(key))

    def _remove_abandoned_drafts(self) -> None:
        """A host or a controller that dies in the middle of an upload leaves one."""
        since = time.monotonic() - _ABANDONED_SECONDS
        self._last_written = {key: at for key, at in self._last_written.items() if at > since}
        for name in self._store.list(_DRAFTS):
            if (key := f"{_DRAFTS}/{name}") not in self._last_written:
                self._store.remove(key)


class RemoteStore(Store):
    """A write-back cache in front of a StoreServer. `find_server` gives the present controller's.

    While there is no controller, it lists and reads what this machine has, and keeps the writes.
    All else then raises ConnectionError.
    """

    def __init__(self, cache: Path, find_server: Callable[[], StoreServer]) -> None:
        self.local = FolderStore(cache)
        self._find_server = find_server

    def read(self, key: str) -> Path:
        path = self.local.read(key)
        if not path.exists():
            with self._only_draft("download") as draft:
                if not path.exists() and self._download(key, draft):
                    self.local.write(key, draft)
        return path

    def write(self, key: str, content: Path | bytes) -> None:
        try:
            self.local.write(key, content)
        finally:  # If the key exists, its first writer may have died before it got here.
            self.local.write(f"{_UNSENT}/{quote(key, safe='')}", b"")

    def list(self, key: str) -> list[str]:
        names = set(self.local.list(key))
        with contextlib.suppress(ConnectionError):
            names.update(_answer(self._find_server().names.call_one(key)))
        return sorted(names)

    def remove(self, key: str) -> None:
        self.local.remove(key)
        _answer(self._find_server().remove.call_one(key))

    def load(self, key: str) -> tuple[int, bytes]:
        return _answer(self._find_server().load.call_one(key))

    def compare_and_swap(self, key: str, expected: int, content: bytes) -> bool:
        return _answer(self._find_server().compare_and_swap.call_one(key, expected, content))

    def is_flushed(self) -> bool:
        return not self.local.list(_UNSENT)

    def flush(self) -> dict[str, OSError]:
        failures = {}
        # A name with a dot is the draft of such a file. Checkpoints are slow, and so go last.
        keys = [unquote(name) for name in self.local.list(_UNSENT) if not name.startswith(".")]
        for key in sorted(keys, key=lambda key: step_in(key) is not None):
            unsent = f"{_UNSENT}/{quote(key, safe='')}"
            try:
                with self._only_draft("upload") as links:
                    if self.local.read(unsent).exists():  # Or another process has sent it.
                        self._upload(key, links)
                        self.local.remove(unsent)
            except OSError as error:
                failures[key] = error
        return failures

    def _download(self, key: str, draft: Path) -> bool:
        server = self._find_server()
        sizes = _answer(server.file_sizes.call_one(key))
        for name, size in sizes.items():
            offsets = range(0, size, _BLOCK_BYTES)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("xb") as copy:
                for block in _answers(server.read_block.call_one(key, name, n) for n in offsets):
                    copy.write(block)
                if copy.tell() != size:
                    raise OSError(f"{Path(key, name)} changed while it was being copied")
        return bool(sizes)

    def _upload(self, key: str, links: Path) -> None:
        server, draft = self._find_server(), f"{_DRAFTS}/{draft_name()}"

        def send(files: Mapping[str, Path]) -> Iterator[Future[None]]:
            for name, path in files.items():
                with path.open("rb") as file:
                    for offset in range(0, max(path.stat().st_size, 1), _BLOCK_BYTES):
                        block = file.read(_BLOCK_BYTES)
                        yield server.write_block.call_one(draft, name, offset, block)

        if not (files := self._link(key, links)):
            return  # A newer checkpoint has taken its place.
        try:
            deque(_answers(send(files)), maxlen=0)
            _answer(server.publish.call_one(draft, key, _sizes_of(files)))
        except OSError:
            server.remove.call_one(draft)
            raise

    def _link(self, key: str, links: Path) -> dict[str, Path]:
        """Hard links to the key's files, which outlast its removal. Empty if that came first."""
        source = self.local.read(key)
        with contextlib.suppress(FileNotFoundError):
            for name, file in files_in(source).items():
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                link = Path.symlink_to if file.is_symlink() else Path.hardlink_to
                link(links / name, file.resolve())
        return files_in(links) if source.exists() else {}

    @contextlib.contextmanager
    def _only_draft(self, name: str) -> Iterator[Path]:
        """Under a lock, since the processes of a host share the cache, and one copy will do."""
        (drafts := self.local.read(_DRAFTS)).mkdir(parents=True, exist_ok=True)
        with (drafts / f"{name}.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(drafts / name, ignore_errors=True)  # A process that died has left it.
            (drafts / name).mkdir()
            try:
                yield drafts / name / "draft"
            finally:
                shutil.rmtree(drafts / name, ignore_errors=True)


def _answer(call: Future[T]) -> T:
    try:
        return call.get(_ANSWER_SECONDS)
    except SupervisionError as error:
        raise ConnectionError(f"the controller cannot be reached: {error}") from None
    except ActorError as error:
        raise OSError(str(error.exception)) from None


def _answers(calls: Iterable[Future[T]]) -> Iterator[T]:
    """In order, with a few calls under way at a time."""
    under_way: deque[Future[T]] = deque()
    for call in calls:
        under_way.append(call)
        if len(under_way) == _BLOCKS_IN_FLIGHT:
            yield _answer(under_way.popleft())
    yield from map(_answer, under_way)
