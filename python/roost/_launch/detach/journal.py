"""What a steward of a detached job has told, kept on disk until a controller has logged it."""

from __future__ import annotations

import contextlib
import heapq
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from roost._common.private_files import check_own
from roost._launch.reports import ToJobActor

_ENTRIES_IN_MEMORY = 4096


class Entry(NamedTuple):
    stamp: float
    """The steward's clock. It rises with each entry, and is the event's time in the log."""
    source: str
    message: ToJobActor


class Journal:
    """A full disk costs entries, but does not stop the training."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._open: BinaryIO | None = None
        self._last_stamps: dict[Path, float] = {}  # Of each file, the open one last.

    def append(self, entry: Entry) -> None:
        try:
            if self._open is None:
                self._folder.mkdir(exist_ok=True)
                path = self._folder / f"{self._name}-{entry.stamp:.6f}"
                self._open = open(path, "xb", buffering=0, opener=_privately)  # noqa: SIM115
            self._last_stamps[Path(self._open.name)] = entry.stamp
            if self._open.write(record := pickle.dumps(entry)) != len(record):
                self.seal()
        except OSError:
            self.seal()

    def seal(self) -> None:
        """After it, other machines can read all entries."""
        file, self._open = self._open, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def forget_until(self, stamp: float) -> None:
        self.seal()
        for path in [path for path, last in self._last_stamps.items() if last <= stamp]:
            del self._last_stamps[path]
            with contextlib.suppress(OSError):
                path.unlink()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def read_journals(folder: Path) -> Iterator[Entry]:
    """In the order of their stamps."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    batch_size = max(_ENTRIES_IN_MEMORY // max(len(paths), 1), 8)
    streams = (_entries_in(path, batch_size) for path in paths)
    return heapq.merge(*streams, key=lambda entry: entry.stamp)


def _entries_in(path: Path, batch_size: int) -> Iterator[Entry]:
    """In batches, since a job can have more journals than a process may have open files."""
    offset, is_whole = 0, False
    while not is_whole:
        batch: list[Entry] = []
        with path.open("rb") as file:
            check_own(path, os.fstat(file.fileno()))
            file.seek(offset)
            try:
                while len(batch) < batch_size:
                    batch.append(pickle.load(file))
            except (EOFError, pickle.UnpicklingError):  # The last may be cut short.
                is_whole = True
            offset = file.tell()
        yield from batch
