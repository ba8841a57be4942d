"""Keeps a second job out of a folder, also where file locks hold only within a machine."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from roost import _core
from roost._common.procfs import status_of
from roost._common.stderr import warn

TERM_SECONDS = 30.0
_RENEWALS_PER_TERM = 6
_NAME = ".lease"


class LeaseTaken(_core.RoostError):
    """Another job holds the folder."""


class _Record(NamedTuple):
    owner: str
    machine: str
    """Where all the owner's processes are. Empty if they are on several."""
    pid: int
    """Of the last to write. It is 0 once that has let go."""
    birth: int
    renewed: float
    inode: int
    """Of the lease's folder. A copy has another."""


class Lease:
    """A record in the folder, which its holders renew by compare-and-swap.

    Processes that give the same owner share it. A holder on this machine is known to be dead at
    once, and one elsewhere after a term without a renewal. Holders also keep a shared lock, which
    speaks for one that is suspended or cannot write, as far as the file system's locks reach.
    """

    def __init__(self, folder: Path, owner: str = "") -> None:
        self._path = folder / _NAME
        self._register = _core.VersionedFolder(bytes(self._path))
        self._owner = hashlib.sha256((owner or str(_core.random_id())).encode()).hexdigest()[:16]
        self._pid = os.getpid()
        self._lock_file: BinaryIO | None = None
        self._last: _Record | None = None  # Another's, if the folder could not be written.
        self._looked_at = 0.0
        self._is_lost = False
        self._has_ended = threading.Event()
        self._mutex = threading.RLock()  # The collector may close it during a renewal.

    def is_held(self, wait: bool = False) -> bool:
        """By another owner. Unless it waits, one that died elsewhere counts for the term."""
        try:
            record = self._load()[1]
            return record is not None and self._is_alive(record, 0 if wait else None)
        except (OSError, _core.RoostError):
            return False

    def acquire(self, on_lost: Callable[[], object] = lambda: None) -> None:
        """Raises LeaseTaken. `on_lost` runs on any thread, if another takes the lease later."""
        self._on_lost = on_lost
        with contextlib.suppress(OSError):
            self._path.mkdir(exist_ok=True)
        if not self._path.is_dir():
            return  # Nobody can write here, so there is nothing to guard.
        while True:
            version, self._last = self._load()
            is_others = self._last is not None and self._last.owner != self._owner
            # Watched for a while however old it looks, since the clocks may differ.
            if self._last and is_others and self._is_alive(self._last, TERM_SECONDS / 2):
                raise LeaseTaken(f"another job holds {self._path.parent}")
            if (not is_others and self._covers_this_process()) or self._swap(version) is not False:
                break
        with contextlib.suppress(OSError):
            self._lock_file = (self._path / self._owner).open("ab+")
            fcntl.flock(self._lock_file, fcntl.LOCK_SH)
        self._looked_at = time.time()
        threading.Thread(target=self._keep_renewing, name="roost-lease", daemon=True).start()

    def check(self) -> None:
        """Before a write: raises LeaseTaken. It reads the folder only if renewals are overdue."""
        if self._looked_at and time.time() - self._looked_at > TERM_SECONDS / 3:
            self._renew()
        if self._is_lost:
            raise LeaseTaken(f"another job has taken over {self._path.parent}")

    def close(self, remove: bool = False) -> None:
        """Only an owner of one process may remove it, since others would think it lost."""
        if os.getpid() != self._pid:
            return  # In a fork.
        with self._mutex, contextlib.suppress(OSError, _core.RoostError):
            self._has_ended.set()
            if self._lock_file is not None:
                self._lock_file.close()
            version, self._last = self._load()
            if self._last is None or self._last.owner != self._owner:
                return
            if remove:
                shutil.rmtree(self._path.rename(f"{self._path}-{self._owner}"))
            elif self._last.pid == self._pid:
                self._swap(version, has_let_go=True)

    def _keep_renewing(self) -> None:
        while not self._has_ended.wait(TERM_SECONDS / _RENEWALS_PER_TERM):
            self._renew()

    def _renew(self) -> None:
        with self._mutex:
            if self._has_ended.is_set():
                return
            self._looked_at = time.time()
            try:
                version, record = self._load()
            except _core.RoostError:
                # One who took it may have ended, and removed it.
                with contextlib.suppress(OSError):
                    self._is_lost = not self._path.exists() and self._path.parent.exists()
            else:
                is_unchanged, self._last = record == self._last, record
                self._is_lost = not (is_unchanged or record is None or record.owner == self._owner)
                # Otherwise another process of the owner has just renewed it.
                if not self._is_lost and (is_unchanged or not self._covers_this_process()):
                    self._swap(version)
            if self._is_lost:
                self._has_ended.set()
                self._on_lost()

    def _covers_this_process(self) -> bool:
        last = self._last
        if last is None or last.machine not in ("", _machine()):
            return False
        return _runs(last) if last.machine else time.time() - last.renewed < TERM_SECONDS / 3

    def _is_alive(self, record: _Record, least_seconds: float | None) -> bool:
        """With a number, it watches a holder elsewhere for that long, or to the end of its term."""
        with contextlib.suppress(OSError), (self._path / record.owner).open("r+b") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        if record.machine == _machine():
            is_original = record.inode == self._path.stat().st_ino
            return is_original and record.pid != os.getpid() and _runs(record)
        if record.machine and not record.pid:
            return False
        left = min(record.renewed + TERM_SECONDS - time.time(), TERM_SECONDS)
        if least_seconds is None or max(left, least_seconds) <= 0:
            return left > 0
        warn(f"waiting to see whether a job on another machine still holds {self._path.parent}")
        deadline = time.monotonic() + max(left, least_seconds)
        while time.monotonic() < deadline:
            time.sleep(TERM_SECONDS / 100)
            if not self._path.exists():
                raise LeaseTaken(f"another job has just left {self._path.parent}")
            if self._load()[1] != record:
                return True
        return False

    def _load(self) -> tuple[int, _Record | None]:
        version, content = self._register.load()
        try:
            return version, _Record(**json.loads(content))
        except (ValueError, TypeError):  # There is none yet, or a power cut has emptied it.
            return version, None

    def _swap(self, version: int, has_let_go: bool = False) -> bool | None:
        """None if the folder cannot be written, which must not stop a job."""
        machine, last, status = _machine(), self._last, status_of(self._pid)
        if last is not None and last.owner == self._owner and last.machine != machine:
            machine = ""
        pid, birth = 0 if has_let_go else self._pid, 0 if status is None else status.birth
        try:
            record = _Record(
                self._owner, machine, pid, birth, time.time(), self._path.stat().st_ino
            )
            if not self._register.compare_and_swap(version, json.dumps(record._asdict()).encode()):
                return False
        except (OSError, _core.RoostError):
            with contextlib.suppress(OSError):
                for draft in self._path.glob("draft-*"):
                    draft.unlink()
            return None
        if last is not None and last.owner != self._owner:
            with contextlib.suppress(OSError):
                (self._path / Path(last.owner).name).unlink()
        self._last = record
        return True


def _machine() -> str:
    """Equal for processes that can look each other up by their pids."""
    return f"{boot_id()} {Path('/proc/self/ns/pid').readlink()} {os.geteuid()}"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _runs(record: _Record) -> bool:
    status = status_of(record.pid)
    return status is not None and status.state != "Z" and status.birth == record.birth
