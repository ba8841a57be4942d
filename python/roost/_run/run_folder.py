"""The folder that holds one run, and its event log."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import math
import os
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roost._common.options import InputError, user_path
from roost._common.output import die
from roost._run.lease import Lease, LeaseTaken
from roost._run.snapshot import remove_copies

FORMAT = 1
_NOT_FLAGS = {
    "script": "the script",
    "arguments": "the arguments",
    "data_sha256": "data whose SHA-256 is",
}


@dataclass(frozen=True)
class Earlier:
    started: Mapping[str, Any]
    """The log's first event."""
    finished: bool
    has_trained: bool


class RunFolder:
    def __init__(self, out: str | None) -> None:
        if out == "":
            raise InputError("--out is empty; give it a folder")
        self.path = _fresh_path() if out is None else user_path(out)
        self.root = self.path.absolute()  # Trainers may change their directory.
        self.events = self.root / "events.jsonl"
        self.model = self.root / "model"
        self.logs = self.root / "logs"
        self.checkpoints = self.root / "checkpoints"
        self.tensorboard = self.root / "tensorboard"
        self.work = self.root / "work"
        """Of use only while the job runs."""
        self.views = self.work / "views"
        # Only a detached job has these.
        self.journals = self.work / "journals"
        self.launch_file = self.work / "launch.pkl"
        self.job_file = self.work / "job.pkl"
        self.deployment_file = self.work / "deployment.pkl"

    @property
    def added_code(self) -> Path:
        """What trainers have imported from outside the snapshot."""
        return self.work / "code"

    @property
    def from_hosts(self) -> Path:
        """A folder for each host that lacks the script: its copy, and what it saves beside that."""
        return self.root / "from-hosts"

    def nearest_existing(self) -> Path:
        """The run folder, or the folder that it will be made in."""
        found = next(path for path in (self.root, *self.root.parents) if path.exists())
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

    def is_running(self, wait: bool = False) -> bool:
        """Whether it has a controller. To be sure of one on another machine takes a wait."""
        with contextlib.suppress(OSError), self.events.open("rb") as log:
            try:  # A controller of a release without leases holds this lock.
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return Lease(self.root).is_held(wait)

    def earlier_run(self, deciding: Mapping[str, Any]) -> Earlier | None:
        """What the folder holds of this very run. Refuses any other run, and one that is live."""
        self.nearest_existing()
        if self.is_running(wait=True):
            raise self._in_use()
        if self.launch_file.exists():
            name = shlex.quote(str(self.path))
            raise InputError(
                f"a detached job may be running in {self.path}; `roost attach {name}` follows it, "
                f"and `roost stop {name}` ends it"
            )
        events = self.read_events()
        started = next(events, {})
        if started.get("event") != "run_started" or not isinstance(started.get("run_id"), str):
            self._check_free()
            return None
        if started.get("format") != FORMAT:
            raise InputError(f"{self.path} is from another version of Roost; upgrade to resume it")
        self.compare(started, deciding)
        names, held_checkpoints = set(), False
        for event in events:
            names.add(name := str(event.get("event")))
            if name == "checkpoint":  # Only a script can keep them elsewhere.
                held_checkpoints = event.get("in_run_folder") or "script" not in started
        has_checkpoint = bool(checkpoint_steps(self.checkpoints))
        finished = "run_finished" in names or self.model.exists()
        if held_checkpoints and not has_checkpoint and not finished:
            raise InputError(
                f"the checkpoints that this run wrote are gone from {self.path / 'checkpoints'}; "
                "put one back, or give --out a new folder to begin again"
            )
        return Earlier(started, finished, has_checkpoint or bool(names & {"step", "checkpoint"}))

    def compare(self, started: Mapping[str, Any], deciding: Mapping[str, Any]) -> None:
        for key, value in json.loads(json.dumps(deciding)).items():
            if key not in started:
                raise self._taken(", of another command")
            if started[key] != value:
                name = _NOT_FLAGS.get(key, "--" + key.replace("_", "-"))
                raise self._taken(f", with {name} {_shown(started[key])}, not {_shown(value)}")

    def claim(self, earlier: Earlier | None) -> EventLog:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            log = EventLog(self, fresh=earlier is None)
            self.tidy()
            self.make_parts()
        except (FileExistsError, LeaseTaken):
            raise self._in_use() from None
        except OSError as error:
            raise InputError(f"cannot make the run folder {self.path}: {error.strerror}") from None
        return log

    def take_over(self) -> EventLog:
        """For a new controller of a job that is running."""
        with contextlib.suppress(LeaseTaken):
            return EventLog(self, fresh=False)
        raise InputError(f"the job in {self.path} has a controller; `roost status` shows it")

    def make_parts(self) -> None:
        for folder in (self.logs, self.checkpoints, self.views):
            folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        remove_copies(self.from_hosts)

    def request(self, verb: str, count: int = 1) -> Path:
        """The request's file, which the controller removes when it takes it."""
        request = self.work / f"{verb}-{count}-{secrets.token_hex(8)}"
        try:
            request.touch()
        except OSError as error:
            raise InputError(
                f"cannot reach the job, since {self.path} cannot be written: {error.strerror}. "
                "SIGTERM to its command stops it, unless it is detached"
            ) from None
        return request

    def take_requests(self, verb: str) -> int:
        """The sum of their counts."""
        count = 0
        with contextlib.suppress(OSError):  # One that cannot be removed waits until it can.
            for request in self.work.glob(f"{verb}-*"):
                request.unlink(missing_ok=True)
                if match := re.fullmatch(r"\w+-(\d{1,4})-\w+", request.name):
                    count += int(match[1])
        return count

    def _check_free(self) -> None:
        if self.events.exists():
            raise self._taken("")
        for taken in (self.model, self.logs, self.checkpoints, self.work):
            if taken.exists() or taken.is_symlink():
                raise InputError(
                    f"{self.path} has a {taken.name!r} already; give --out a new folder"
                )

    def _taken(self, detail: str) -> InputError:
        return InputError(f"{self.path} holds another run{detail}; give --out a new folder")

    def _in_use(self) -> InputError:
        return InputError(f"another job is running in {self.path}; give --out a new folder")


def check_mark(mark: Path) -> None:
    """Before a job's process changes checkpoints. Whoever claims the folder removes the marks."""
    try:
        mark.open("rb").close()  # Unlike stat, this asks an NFS server.
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and mark.parents[1].is_dir():
            raise LeaseTaken(f"another job has taken over {mark.parents[1]}") from None


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return shlex.join(map(str, value)) or "(none)"
    return "unset" if value is None else str(value)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def checkpoint_steps(folder: Path) -> list[int]:
    """The newest first."""
    names = (re.fullmatch(r"step-([0-9]{8,18})", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def flush(*paths: Path) -> None:
    """Waits until these files, or the entries of these folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
    """Holds the lease that keeps other jobs out of the folder. To lose it ends the process."""

    def __init__(self, folder: RunFolder, fresh: bool) -> None:
        self._folder, self._lease = folder, Lease(folder.root)
        self._lease.acquire(
            lambda: die(f"roost: another job has taken over {folder.path}, so this one stops")
        )
        try:
            self._file = folder.events.open("xb" if fresh else "ab+", buffering=0)
        except OSError:
            self._lease.close(remove=True)
            raise
        self._in_line = (
            not fresh and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n"
        )
        self.failure: OSError | None = None
        """The last one. A full disk costs lines of the log, but does not stop the training."""

    def write(self, event: str, **fields: Any) -> None:
        self._lease.check()
        stamp = fields.pop("time", None) or time.time()
        if event == "checkpoint":  # So that a resume can tell whether they have been removed.
            with contextlib.suppress(OSError):
                fields["in_run_folder"] = bool(checkpoint_steps(self._folder.checkpoints))
        # JSON has no NaN.
        fields = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in fields.items()
        }
        line = json.dumps({"time": stamp, "event": event, **fields}).encode() + b"\n"
        line = b"\n" * self._in_line + line
        try:
            self._in_line = self._file.write(line) != len(line)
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
