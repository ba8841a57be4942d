"""The folder that holds one run, and its event log."""

from __future__ import annotations

import json
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roost._launch.options import InputError, user_path

FORMAT = 1


class RunFolder:
    def __init__(self, out: str | None) -> None:
        if out == "":
            raise InputError("--out is empty; give it a folder")
        self.path = _fresh_path() if out is None else user_path(out)
        self._root = self.path.absolute()  # Trainers may change their directory.
        self.events = self._root / "events.jsonl"
        self.model = self._root / "model"
        self.logs = self._root / "logs"
        self.checkpoints = self._root / "checkpoints"
        self.work = self._root / "work"
        """Of use only while the job runs."""

    def nearest_existing(self) -> Path:
        """The run folder, or the folder that it will be made in."""
        found = next(path for path in (self._root, *self._root.parents) if path.exists())
        if not found.is_dir():
            raise InputError(f"{found} is a file; give --out a folder")
        return found

    def read_events(self) -> Iterator[dict[str, Any]]:
        """Skips lines that cannot be read, such as a last one that was cut short."""
        if not self.events.is_file():
            return
        with self.events.open("rb") as lines:
            for line in lines:
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict):
                    yield event

    def check_free(self, detail: str = "") -> None:
        self.nearest_existing()
        if self.events.exists():
            raise InputError(f"{self.path} holds another run{detail}; give --out a new folder")
        for taken in (self.model, self.logs, self.checkpoints, self.work):
            if taken.exists() or taken.is_symlink():
                raise InputError(
                    f"{self.path} has a {taken.name!r} already; give --out a new folder"
                )

    def claim(self) -> EventLog:
        self.check_free()
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            log = EventLog(self.events)  # Exclusive, so that of two jobs only one gets the folder.
            for folder in (self.logs, self.checkpoints, self.work):
                folder.mkdir()
        except OSError as error:
            self.check_free()
            raise InputError(f"cannot make the run folder {self.path}: {error.strerror}") from None
        return log

    def tidy(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)


def is_run_folder(path: Path) -> bool:
    return (path / "events.jsonl").is_file() and (path / "checkpoints").is_dir()


def _fresh_path() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path, attempt = Path("runs", stamp), 1
    while path.exists():
        attempt += 1
        path = Path("runs", f"{stamp}-{attempt}")
    return path


class EventLog:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)

    def write(self, event: str, **fields: Any) -> None:
        # JSON has no NaN.
        fields = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in fields.items()
        }
        self._file.write(
            json.dumps({"time": time.time(), "event": event, **fields}).encode() + b"\n"
        )

    def close(self) -> None:
        self._file.close()
