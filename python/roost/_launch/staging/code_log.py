"""Records in the event log which code a run has had, so that a resume can say what has changed."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from roost._common.output import say
from roost._launch.staging.import_hook import load_additions
from roost._run.event_log import EventLog
from roost._run.run_folder import RunFolder
from roost._run.snapshot import Snapshot, digest_of, normal

_FILES_NAMED = 5


class CodeLog:
    """Files are named from the script's folder, which may be moved. Make it before the claim."""

    def __init__(self, folder: RunFolder, snapshot: Snapshot) -> None:
        self._logged: dict[str, str] = {}
        for event in folder.read_events():
            if event.get("event") == "code" and isinstance(event.get("files"), dict):
                self._logged |= event["files"]
            elif isinstance(event.get("script_sha256"), str):  # All that early logs have.
                self._logged[os.path.relpath(snapshot.main, snapshot.home)] = event["script_sha256"]
        # A controller that was killed has not logged these.
        self._before = self._logged | _digests(load_additions(folder.added_code)[1], snapshot)
        self._now = _digests(snapshot.sources, snapshot)
        for name in self._before.keys() - self._now.keys():
            with contextlib.suppress(OSError):
                self._now[name] = digest_of(Path(normal(snapshot.home / name)).read_bytes())
        self.changed = sorted(n for n, new in self._now.items() if self._before.get(n, new) != new)

    def describe_changes(self) -> str:
        more = len(self.changed) - _FILES_NAMED
        return ", ".join(self.changed[:_FILES_NAMED]) + (f" and {more} more" if more > 0 else "")

    def record(self, log: EventLog) -> None:
        if new := {name: d for name, d in self._now.items() if self._logged.get(name) != d}:
            log.write("code", files=new)
        if self.changed:
            log.write("code_changed", files=self.changed)
            say(f"the run goes on with code that has changed: {self.describe_changes()}")


def record_additions(log: EventLog, folder: RunFolder, snapshot: Snapshot | None) -> None:
    """At the end: the code that trainers have met outside the snapshot."""
    if snapshot is not None and (new := _digests(load_additions(folder.added_code)[1], snapshot)):
        log.write("code", files=new)


def _digests(sources: Mapping[str, bytes | None], snapshot: Snapshot) -> dict[str, str]:
    return {
        os.path.relpath(path, snapshot.home): digest_of(zlib.decompress(packed))
        for path, packed in sources.items()
        if packed is not None
    }
