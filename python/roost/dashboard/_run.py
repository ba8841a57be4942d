"""Keeps a history up with its run folder."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from roost._common.options import InputError, user_path
from roost._common.printable import printable
from roost._run.run_folder import RunFolder
from roost.dashboard._history import History
from roost.dashboard._reader import LogReader, LogReplaced

Status = Literal["running", "detached", "finished", "stopped", "died"]
STATUSES: tuple[Status, ...] = ("running", "detached", "finished", "stopped", "died")


class Run:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.reader, self.history = LogReader(folder.events), History()
        self._refusal = ""  # Holds until the log is replaced, since the history has a gap.

    def advance(self, until: int | None = None) -> bool:
        """Reads one piece of the log, if there is one before that offset."""
        try:
            events = self.reader.read(until)
        except FileNotFoundError:  # What has been read is still worth showing.
            return False
        except LogReplaced:
            self.reader, self.history = LogReader(self.folder.events), History()
            self._refusal = ""
            return True
        if not self._refusal:
            try:
                for event in events or ():
                    self.history.add(event)
            except InputError as error:
                self._refusal = f"{self.folder.path}: {error}"
        if self._refusal:
            raise InputError(self._refusal)
        return events is not None

    def catch_up(self, seconds: float = math.inf) -> bool:
        """Whether it has got to where the log ended when it began."""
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
            if self.folder.launch_file.exists():
                return "detached"
            self.advance()  # It may have ended since the last read.
        if self.history.ending is None:
            return "died"
        return "finished" if self.history.ending["event"] == "run_finished" else "stopped"


def open_runs(names: Sequence[str]) -> list[Run]:
    """Each is named by as much of its path's end as tells it from the others."""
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
        if not run.history.launches and not run.folder.is_running():
            raise InputError(f"{run.folder.events} is not an event log of Roost's")
    return runs
