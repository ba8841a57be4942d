"""A host's folder for its mirror and its copies of inputs, of which only results outlast a job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

from roost._common.stderr import warn
from roost._run.lease import boot_id
from roost._run.run_folder import RunFolder
from roost._run.snapshot import remove_copies

_PREFIX = "roost-mirror-"
_PREFIX_OF_SAVED = "roost-saved-"
_CLAIM = "claim"


class Scratch:
    """Locked while its process lives. One that is killed leaves it to the next on that host."""

    def __init__(self) -> None:
        _sweep_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._claim = (self.path / "unlocked").open("xb", buffering=0)
        self._claim.write(b"\n".join(_names_of_this_host()))
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        (self.path / "unlocked").rename(self.path / _CLAIM)

    def remove(self) -> None:
        with contextlib.suppress(OSError), self._claim:
            _remove(self.path)


def mirror_in(scratch: Path) -> RunFolder:
    return RunFolder(str(scratch.resolve() / "run"))


def saved_in(scratch: Path) -> list[Path]:
    """The folders with what the job's program has saved. The copy of a script is removed."""
    mirror = mirror_in(scratch)
    remove_copies(mirror.from_hosts)
    return [path for path in (mirror.model, *mirror.from_hosts.glob("*")) if path.is_dir()]


def _sweep_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _CLAIM).open("r+b") as claim:
            # The temporary folder may be shared, and its locks may not reach other hosts.
            names = set(claim.read().splitlines())
            is_local = not names or names & _names_of_this_host()
            if is_local and folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)


def _names_of_this_host() -> set[bytes]:
    """One outlasts a restart of the machine, and the other a container."""
    return {os.fsencode(socket.gethostname()), boot_id().encode()}


def _remove(folder: Path) -> None:
    """The claim goes last, since without it no sweep would finish a removal that is cut short."""
    for part in saved_in(folder):
        kept = folder.with_name(folder.name.replace(_PREFIX, _PREFIX_OF_SAVED))
        kept.mkdir(0o700, exist_ok=True)
        part.rename(kept / part.name)
        warn(f"what a job saved on this host is in {kept / part.name}")
    for part in set(folder.iterdir()) - {folder / _CLAIM}:
        shutil.rmtree(part, ignore_errors=True)
    if not any(part.is_dir() for part in folder.iterdir()):
        shutil.rmtree(folder)
