"""Writes and reads events.jsonl."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roost._common.output import die
from roost._run.lease import Lease


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Skips lines that cannot be read, such as a last one that was cut short."""
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(event, dict):
                yield event


class EventLog:
    """Holds the lease that keeps other jobs out of the folder. To lose it ends the process."""

    def __init__(self, path: Path, is_new: bool) -> None:
        self._lease = Lease(path.parent)
        self._lease.acquire(
            lambda: die(f"roost: another job has taken over {path.parent}, so this one stops")
        )
        try:
            self._file = path.open("xb" if is_new else "ab+", buffering=0)
        except OSError:
            self._lease.close(remove=True)
            raise
        self._is_in_mid_line = (
            not is_new and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n"
        )
        self.failure: OSError | None = None
        """The last one. A full disk costs lines of the log, but does not stop the training."""

    def write(self, event: str, **fields: Any) -> None:
        """The event's time is the present one, unless the fields have a `time`."""
        self._lease.check()
        stamp = fields.pop("time", None) or time.time()
        # JSON has no NaN.
        fields = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in fields.items()
        }
        line = json.dumps({"time": stamp, "event": event, **fields}).encode() + b"\n"
        line = b"\n" * self._is_in_mid_line + line
        try:
            self._is_in_mid_line = self._file.write(line) != len(line)
        except OSError as error:
            self.failure = error

    def sync(self) -> bool:
        """Whether every line so far is on the disk."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            self.failure = error
        return self.failure is None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # NFS may report a full disk only here.
            self._file.close()
        self._lease.close(remove=True)
