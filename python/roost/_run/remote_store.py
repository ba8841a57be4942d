"""The controller's run folder, for a host that does not see it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from roost._run.checkpoints import CheckpointFolder, step_of
from roost._run.store import FolderStore, Store, draft_name, fsync
from roost.actor import Actor, ActorError, Future, SupervisionError, endpoint

T = TypeVar("T")

_BLOCK_BYTES = 4 << 20
_BLOCKS_IN_FLIGHT = 3
_ANSWER_SECONDS = 300
_DRAFTS = "work/drafts"
_UNSENT = "work/unsent"  # Has an empty file for each key that `flush` has yet to send.


def files_in(path: Path, deep: bool = True) -> dict[str, Path]:
    """By their names within it. The name of a plain file is empty."""
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    found = sorted(path.rglob("*") if deep else path.iterdir())
    return {str(each.relative_to(path)): each for each in found if each.is_file()}


class StoreServer(Actor):
    """In the controller: serves the run folder, and under further keys a program's inputs."""

    def __init__(self, store: FolderStore, inputs: Mapping[str, Path], keep: int) -> None:
        self._store, self._inputs, self._keep = store, inputs, keep

    @endpoint
    def file_sizes(self, key: str) -> dict[str, int]:
        files = files_in(self._path(key), deep=key not in self._inputs)
        return {name: file.stat().st_size for name, file in files.items()}

    @endpoint
    def read_block(self, key: str, name: str, offset: int) -> bytes:
        with (self._path(key) / name).open("rb") as file:
            return os.pread(file.fileno(), _BLOCK_BYTES, offset)

    @endpoint
    def write_block(self, draft: str, name: str, offset: int, block: bytes) -> None:
        self._store.check_owner()
        path = self._store.read(draft) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(block)

    @endpoint
    def publish(self, draft: str, key: str) -> None:
        """It replaces what the key had, which is the same, or older, or damaged."""
        path = self._store.read(draft)
        fsync(*path.rglob("*"))
        self._store.remove(key)
        self._store.write(key, path)
        # Only here is it known which checkpoints have arrived, and so which may go.
        if (step := step_of(key.removeprefix("checkpoints/"))) is not None:
            CheckpointFolder(self._store).prune(self._keep, step, lambda each: each <= step)

    @endpoint
    def names(self, key: str) -> list[str]:
        return self._store.list(key)

    @endpoint
    def remove(self, key: str) -> None:
        self._store.remove(key)

    @endpoint
    def load(self, key: str) -> tuple[int, bytes]:
        return self._store.load(key)

    @endpoint
    def compare_and_swap(self, key: str, expected: int, content: bytes) -> bool:
        return self._store.compare_and_swap(key, expected, content)

    def _path(self, key: str) -> Path:
        return self._inputs.get(key) or self._store.read(key)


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
            with self._locked("download"), self._draft() as draft:
                if not path.exists() and self._download(key, draft):
                    self.local.write(key, draft)
        return path

    def write(self, key: str, content: Path | bytes) -> None:
        self.local.write(key, content)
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
        with self._locked("upload"):
            for name in self.local.list(_UNSENT):
                if name.startswith("."):  # The draft of such a file.
                    continue
                try:
                    self._upload(unquote(name))
                    self.local.remove(f"{_UNSENT}/{name}")
                except OSError as error:
                    failures[unquote(name)] = error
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

    def _upload(self, key: str) -> None:
        server, draft = self._find_server(), f"{_DRAFTS}/{draft_name()}"

        def send(files: Mapping[str, Path]) -> Iterator[Future[None]]:
            for name, path in files.items():
                with path.open("rb") as file:
                    for offset in range(0, max(path.stat().st_size, 1), _BLOCK_BYTES):
                        block = file.read(_BLOCK_BYTES)
                        yield server.write_block.call_one(draft, name, offset, block)

        with self._draft() as links:
            if not (files := self._link(key, links)):
                return  # A newer checkpoint has taken its place.
            try:
                deque(_answers(send(files)), maxlen=0)
                _answer(server.publish.call_one(draft, key))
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
    def _draft(self) -> Iterator[Path]:
        (drafts := self.local.read(_DRAFTS)).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=drafts) as folder:
            yield Path(folder, "draft")

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        """The processes of a host share the cache, and one copy is enough for all."""
        self.local.root.mkdir(parents=True, exist_ok=True)
        with self.local.read(f".{name}.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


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
