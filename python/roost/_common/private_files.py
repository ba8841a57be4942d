"""Files that only their owner may read or write: tokens, and pickles of live jobs."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import cloudpickle


def save_private(path: Path, content: bytes) -> None:
    """Writes the file atomically, with mode 0600 from the start."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def save_pickle(path: Path, value: object) -> None:
    save_private(path, cloudpickle.dumps(value))


def check_own(path: Path, status: os.stat_result) -> None:
    """Refuses a file that another user could have written, since unpickling it would run code."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o002:
        raise PermissionError(f"{path} is another user's, or others can write it; it is not read")
