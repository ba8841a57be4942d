"""The reports of a detached job's supervisor, kept on disk until a controller has logged them."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from roost._common.private_files import check_own
from roost._launch.reports import Entry
from roost._run import records

_ENTRIES_IN_MEMORY = 4096


class Journal:
    """A full disk costs entries, but does not stop the training."""

    def __init__(self, folder: Path, supervisor: int) -> None:
        self._folder, self._supervisor = folder, supervisor
        self._open: BinaryIO | None = None
        self._last_stamps: dict[Path, float] = {}  # Of each file, the open one last.

    def append(self, entry: Entry) -> None:
        try:
            if self._open is None:
                self._folder.parent.mkdir(exist_ok=True)
                self._folder.mkdir(0o700, exist_ok=True)
                path = self._folder / f"{self._supervisor}-{entry.stamp:.6f}.jsonl"
                self._open = open(path, "xb", buffering=0, opener=_privately)  # noqa: SIM115
            self._last_stamps[Path(self._open.name)] = entry.stamp
            if self._open.write(line := records.dumps(list(entry))) != len(line):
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
    paths = sorted(folder.rglob("*.jsonl"))
    batch_size = max(_ENTRIES_IN_MEMORY // max(len(paths), 1), 8)
    streams = (_entries_in(path, batch_size) for path in paths)
    return heapq.merge(*streams, key=lambda entry: entry.stamp)


def _entries_in(path: Path, batch_size: int) -> Iterator[Entry]:
    """In batches, since a job can have more journals than a process may have open files."""
    offset = 0
    while True:
        with path.open("rb") as file:
            check_own(path, os.fstat(file.fileno()))
            file.seek(offset)
            lines = list(itertools.islice(file, batch_size))
        offset += sum(map(len, lines))
        for line in lines:
            with contextlib.suppress(ValueError):  # The last may be cut short.
                yield Entry(*records.loads(line))
        if len(lines) < batch_size:
            return
