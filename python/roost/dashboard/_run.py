"""Opens runs for viewing, and keeps their histories up to date with their event logs."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._common.printable import printable
from roost._run.run_folder import RunFolder
from roost.dashboard._history import History
from roost.dashboard._log_reader import LogReader, LogReplaced

Status = Literal["running", "detached", "finished", "stopped", "died"]
STATUSES = get_args(Status)
LIVE_STATUSES = ("running", "detached")


class Run:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self._start_over()

    def _start_over(self) -> None:
        self.reader, self.history = LogReader(self.folder.events), History()
        self._error = ""  # It stays until the log is replaced, since the history has a gap.

    def advance(self, until: int | None = None) -> bool:
        """Reads one chunk of the log before that offset, and returns whether there was one."""
        try:
            events = self.reader.read(until)
        except FileNotFoundError:  # What has been read is still worth showing.
            return False
        except LogReplaced:
            self._start_over()
            return True
        if not self._error:
            try:
                for event in events or ():
                    self.history.add(event)
            except InputError as error:
                self._error = f"{self.folder.path}: {error}"
        if self._error:
            raise InputError(self._error)
        return events is not None

    def catch_up(self, seconds: float = math.inf) -> bool:
        """Reads all that the log has at this moment, and returns False if the time ran out."""
        deadline, end = time.monotonic() + seconds, None
        while self.advance(end):
            end = end or self.reader.size or None
            if time.monotonic() > deadline:
                return False
        return True

    def status(self) -> Status:
        if self.history.ending is None:
            if self.folder.is_running():
                return "running"
            if self.folder.has_detached_job():
                return "detached"
            self.advance()  # It may have ended since the last read.
        if self.history.ending is None:
            return "died"
        return "finished" if self.history.ending["event"] == "run_finished" else "stopped"

    def now(self, status: str) -> float:
        """Returns the time up to which the run is shown. It moves on only while the job runs."""
        latest = self.history.last_event_time
        return max(time.time(), latest) if status == "running" else latest


def open_runs(names: Sequence[str]) -> list[Run]:
    """Names each run by the last parts of its path, as many as it takes to tell them apart."""
    paths = [user_path(name) for name in names]
    paths = [path.parent if path.name == "events.jsonl" else path for path in paths]
    paths = list(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))
    depth = 1
    while max(Counter(path.parts[-depth:] for path in paths).values()) > 1:
        depth += 1
    runs = [Run(RunFolder(str(p)), printable("/".join(p.parts[-depth:]))) for p in paths]
    for run in runs:
        try:
            if not run.folder.events.is_file():
                raise InputError(f"{run.folder.path} is not a run folder: it has no events.jsonl")
            run.advance()
        except OSError as error:
            raise InputError(f"cannot read {run.folder.events}: {error.strerror}") from None
        if not run.history.launch_times and not run.folder.is_running():
            raise InputError(f"{run.folder.events} is not an event log of Roost's")
    return runs
