"""The folder that holds one run: its parts, and who may use it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._run.checkpoints import CheckpointFolder
from roost._run.event_log import EventLog, read_events
from roost._run.lease import Lease, LeaseTaken
from roost._run.settings import JobSettings
from roost._run.snapshot import remove_copies
from roost._run.store import FolderStore

FORMAT = 1
_NOT_FLAGS = {
    "script": "the script",
    "arguments": "the arguments",
    "data_sha256": "data whose SHA-256 is",
}


# Keys in the run's store. All in work/ is of use only while the job runs.
VIEWS = "work/views"
JOURNALS = "work/journals"
# What a detached job's next controller needs.
PLAN = "work/plan.json"
SCHEDULER_JOB = "work/job.pkl"
DEPLOYMENT = "work/deployment"
PICKLED_PLAN = "work/launch.pkl"  # The first release wrote this in place of the plan.


@dataclass(frozen=True)
class EarlierRun:
    """What a folder holds of a run that is to be resumed."""

    started: Mapping[str, Any]
    """The log's first event."""
    finished: bool
    has_trained: bool


class RunFolder:
    def __init__(self, out: str | None) -> None:
        if out == "":
            raise InputError("--out is empty; give it a folder")
        self.path = _fresh_path() if out is None else user_path(out)
        """As the user gave it, for messages."""
        self.root = self.path.absolute()  # Trainers may change their directory.
        self.store = FolderStore(self.root)
        self.events = self.root / "events.jsonl"
        self.model = self.root / "model"
        self.logs = self.root / "logs"
        self.checkpoints = self.root / "checkpoints"
        self.tensorboard = self.root / "tensorboard"
        self.work = self.root / "work"
        self.added_code = self.work / "code"
        """What trainers have imported from outside the snapshot."""
        self.from_hosts = self.root / "from-hosts"
        """A folder for each host that lacks the script: its copy, and what it saves beside that."""

    def has_detached_job(self) -> bool:
        """It may have ended without a controller, and may have one."""
        return any(self.store.read(key).exists() for key in (PLAN, PICKLED_PLAN))

    def newest_checkpoint(self) -> int | None:
        return next(iter(CheckpointFolder(self.store).steps()), None)

    def weights_sha256(self) -> str:
        """Of the model that `roost train` has saved."""
        return file_sha256(self.model / "model.safetensors")

    def nearest_existing(self) -> Path:
        """The run folder, or the folder that it will be made in."""
        found = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not found.is_dir():
            raise InputError(f"{found} is a file; give --out a folder")
        return found

    def read_events(self) -> Iterator[dict[str, Any]]:
        return read_events(self.events)

    def is_running(self, wait: bool = False) -> bool:
        """Whether it has a controller. To be sure of one on another machine takes a wait."""
        with contextlib.suppress(OSError), self.events.open("rb") as log:
            try:  # A controller of the first release, which has no leases, holds this lock.
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return Lease(self.root).is_held(wait)

    def earlier_run(self, deciding: Mapping[str, Any]) -> EarlierRun | None:
        """What the folder holds of this very run. Refuses any other run, and one that is live."""
        self.nearest_existing()
        if self.is_running(wait=True):
            raise self._in_use()
        if self.has_detached_job():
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
        has_checkpoint = self.newest_checkpoint() is not None
        finished = "run_finished" in names or self.model.exists()
        if held_checkpoints and not has_checkpoint and not finished:
            raise InputError(
                f"the checkpoints that this run wrote are gone from {self.path / 'checkpoints'}; "
                "put one back, or give --out a new folder to begin again"
            )
        return EarlierRun(started, finished, has_checkpoint or bool(names & {"step", "checkpoint"}))

    def compare(self, started: Mapping[str, Any], deciding: Mapping[str, Any]) -> None:
        """Refuses a run that began with other values. One older than a flag had its default."""
        switches = {key: False for key, value in deciding.items() if isinstance(value, bool)}
        started = {**switches, **json.loads(json.dumps(JobSettings().deciding())), **started}
        for key, value in json.loads(json.dumps(deciding)).items():
            if key not in started:
                raise self._taken(", of another command")
            if started[key] != value:
                name = _NOT_FLAGS.get(key, "--" + key.replace("_", "-"))
                raise self._taken(f", with {name} {_shown(started[key])}, not {_shown(value)}")

    def claim(self, earlier: EarlierRun | None) -> EventLog:
        """Takes the folder for a new job, and removes what an earlier one has left in work/."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            log = EventLog(self.events, is_new=earlier is None)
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
            return EventLog(self.events, is_new=False)
        raise InputError(f"the job in {self.path} has a controller; `roost status` shows it")

    def make_parts(self) -> None:
        for folder in (self.logs, self.checkpoints, self.store.read(VIEWS)):
            folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        remove_copies(self.from_hosts)

    def request(self, verb: str, count: int = 1) -> Path:
        """Asks the controller for something. It removes the returned file when it takes that on."""
        key = f"work/{verb}-{count}-{secrets.token_hex(8)}"
        try:
            self.store.write(key, b"")
        except OSError as error:
            raise InputError(
                f"cannot reach the job, since {self.path} cannot be written: {error.strerror}. "
                "SIGTERM to its command stops it, unless it is detached"
            ) from None
        return self.store.read(key)

    def take_requests(self, verb: str) -> int:
        """The sum of their counts."""
        count = 0
        with contextlib.suppress(OSError):  # One that cannot be removed waits until it can.
            for name in self.store.list("work"):
                if match := re.fullmatch(rf"{verb}-(\d{{1,4}})-\w+", name):
                    self.store.remove(f"work/{name}")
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


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return shlex.join(map(str, value)) or "(none)"
    return "unset" if value is None else str(value)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(4 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_run_folder(path: Path) -> bool:
    return (path / "events.jsonl").is_file() and (path / "checkpoints").is_dir()


def _fresh_path() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path, attempt = Path("runs", stamp), 1
    while path.exists():
        attempt += 1
        path = Path("runs", f"{stamp}-{attempt}")
    return path
