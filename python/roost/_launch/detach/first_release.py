"""Opens the folder of a detached job of the first release, which kept pickles in work/.

Such a job cannot be attached to, since its processes speak another protocol. Once it has ended, its
journals have the steps and faults that its log lacks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import io
import math
import pickle
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roost._common.addresses import split_address
from roost._common.errors import InputError
from roost._common.output import say
from roost._common.private_files import check_own
from roost._common.procfs import status_of
from roost._core import Cause, ReplicaOutcome
from roost._launch.detach.stored import load_job, read_history
from roost._launch.endings import Interrupted, JobFailed, Summary
from roost._launch.lifecycle import log_finish
from roost._launch.reports import Entry, Listening
from roost._launch.tracker import Tracker
from roost._run import events
from roost._run.event_log import EventLog
from roost._run.run_folder import JOURNALS, PICKLED_PLAN, RunFolder
from roost._run.settings import JobSettings

# A job on other machines that has written nothing for this long, and does not answer, has ended.
_QUIET_SECONDS = 600
_CONNECT_SECONDS = 3


def has_job(folder: RunFolder) -> bool:
    return folder.store.read(PICKLED_PLAN).exists()


def why_not_ended(folder: RunFolder) -> str:
    """Says what to do about a job that may still run. Empty if it has ended."""
    history, logged = read_history(folder), folder.read_events()
    started = [
        (each["host"], each["pid"]) for each in logged if each.get("event") == "proc_started"
    ]
    newest = history.last_step_at or history.began
    has_finished, listening = False, _stored_listening(folder)
    for stamp, _, report in read_journals(folder):
        newest = max(newest, stamp)
        if isinstance(report, events.Started):
            started.append((report.host, report.pid))
        elif isinstance(report, Listening):
            listening = max(listening, report)
        has_finished |= getattr(report, "how", None) is ReplicaOutcome.FINISHED
    own = [pid for host, pid in started if host == socket.gethostname()]
    if history.started["on"] == "local" and not history.started["hosts"] and own:
        may_run = any(map(_is_roost, own))
    else:
        is_recent = not has_finished and time.time() - newest < _QUIET_SECONDS
        may_run = is_recent or _accepts(listening.address)
    if not may_run:
        return ""
    return (
        f"the detached job in {folder.path} is from an earlier version of Roost, and may still be "
        "running. Follow it or stop it with that version; this one can open the run once the job "
        "has ended"
    )


def complete_log(folder: RunFolder) -> Summary:
    """Logs the journals and the end, and clears work/. Raises JobFailed if the job stopped."""
    if advice := why_not_ended(folder):
        raise InputError(advice)
    with contextlib.closing(folder.take_over()) as log:
        try:
            summary = _replay(folder, log)
        except (JobFailed, Interrupted) as ending:
            log.write("run_stopped", cause=str(ending))
            _clear(folder)
            raise JobFailed(str(ending)) from None
        _clear(folder)
        return summary


def _replay(folder: RunFolder, log: EventLog) -> Summary:
    started = (history := read_history(folder)).started
    settings = JobSettings(**{name: started[name] for name in ("replicas", "min_replicas")})
    tracker = Tracker(settings, folder, log, history)
    tracker.is_catching_up = True
    for stamp, _, report in read_journals(folder):
        if isinstance(report, events.Event):
            tracker.handle(report, stamp)
    log.write("attached")
    for replica in tracker.progress.active():
        tracker.handle(events.Retired(replica, ReplicaOutcome.LATE), None)
    tracker.ending.is_over(time.monotonic())
    tracker.ending.is_over(math.inf)  # With nobody left to wait for, it raises unless all is well.
    return log_finish(folder, log, tracker.summary(), saves_model="script" not in started)


def _clear(folder: RunFolder) -> None:
    if read_history(folder).started["on"] != "local":
        try:
            load_job(folder)
        except InputError as refusal:  # It has the command that ends the job.
            say(f"warning: the scheduler may still hold something of the job: {refusal}")
    folder.tidy()


def read_journals(folder: RunFolder) -> Iterator[Entry]:
    """The events and the lighthouse's addresses, in the order of their stamps."""
    paths = sorted(path for path in folder.store.read(JOURNALS).rglob("*") if path.is_file())
    return heapq.merge(*map(_entries_in, paths), key=lambda entry: entry.stamp)


def _entries_in(path: Path) -> Iterator[Entry]:
    for entry in _unpickle_all(path):
        stamp, _, report = entry.arguments
        if (known := _converted(report)) is not None:
            yield Entry(stamp, 0, known)


def _converted(old: Any) -> Any:
    name = type(old).__name__
    cls = Listening if name == "Listening" else getattr(events, name, None)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return None
    fields = dict(old.state)
    if cls is events.Fault:
        fields.update(kind=Cause[fields["kind"].upper()], position=_converted(fields["position"]))
    elif cls is events.Retired:
        fields["how"] = ReplicaOutcome[fields["how"].replace("unwell", "abandoned").upper()]
    return cls(**fields)


def _stored_listening(folder: RunFolder) -> Listening:
    path = folder.work / "deployment.pkl"
    stored = next(_unpickle_all(path), None) if path.exists() else None
    return Listening() if stored is None else _converted(stored.state["listening"])


def _is_roost(pid: int) -> bool:
    with contextlib.suppress(OSError):
        is_alive = (status := status_of(pid)) is not None and status.state != "Z"
        return is_alive and b"roost" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def _accepts(address: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
        return True
    return False


class _Inert:
    """Stands in for any class or function of a pickle, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = {}  # noqa: RUF012

    def __new__(cls, *arguments: Any) -> _Inert:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __call__(self, *arguments: Any) -> _Inert:
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """It imports and runs nothing, so it does not matter that the classes have moved."""

    def find_class(self, module: str, name: str) -> Any:
        return range if (module, name) == ("builtins", "range") else type(name, (_Inert,), {})


def _unpickle_all(path: Path) -> Iterator[Any]:
    check_own(path, path.stat())
    content = io.BytesIO(path.read_bytes())
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The last may be cut short.
        while True:
            yield _InertUnpickler(content).load()
