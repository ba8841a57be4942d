"""A death is reported before its process's memory is freed. On a GPU the successor needs that."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from roost._common.procfs import status_of
from roost._core import GpuError

_PATIENCE_SECONDS = 120


def take_over_gpu(record: Path) -> None:
    """Waits until the trainer that `record` names is gone, and then names this one there."""
    with contextlib.suppress(OSError, ValueError):
        pid, birth = map(int, record.read_text().split())
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _is_left(pid, birth):
            if time.monotonic() > deadline:
                raise GpuError(
                    f"the last trainer here (pid {pid}) has not freed its GPU {_PATIENCE_SECONDS} "
                    "s after its end; it may be stuck in the driver"
                )
            time.sleep(0.005)
    if (own := status_of(os.getpid())) is not None:
        with contextlib.suppress(OSError):  # A full disk must not stop the training.
            record.write_text(f"{os.getpid()} {own.birth}")


def _is_left(pid: int, birth: int) -> bool:
    """Its forks count too, since they keep the driver's files open. They are its process group."""
    if (status := status_of(pid)) is not None:
        return status.birth == birth
    try:
        os.killpg(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
