"""A host's folder for its mirror and its copies of inputs, which must not outlast the job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "roost-mirror-"
_CLAIM = "claim"


class Scratch:
    """Locked while its process lives. One that is killed leaves it to the next on that host."""

    def __init__(self) -> None:
        _sweep_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._claim = (self.path / "unlocked").open("xb")
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        (self.path / "unlocked").rename(self.path / _CLAIM)

    def remove(self) -> None:
        with contextlib.suppress(OSError), self._claim:
            _remove(self.path)


def _sweep_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _CLAIM).open("r+b") as claim:
            if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)


def _remove(folder: Path) -> None:
    """The claim goes last, since without it no sweep would finish a removal that is cut short."""
    for part in set(folder.iterdir()) - {folder / _CLAIM}:
        shutil.rmtree(part, ignore_errors=True)
    if not any(part.is_dir() for part in folder.iterdir()):
        shutil.rmtree(folder)
