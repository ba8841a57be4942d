"""What the kernel tells about this machine and its processes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class ProcessStatus(NamedTuple):
    state: str
    """A letter: T if it is stopped, and Z if it has ended."""
    birth: int
    """Clock ticks since the machine started."""


def status_of(pid: int) -> ProcessStatus | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return ProcessStatus(fields[0].decode(), int(fields[19])) if fields else None


def is_stopped(pid: int) -> bool:
    return (status := status_of(pid)) is not None and status.state == "T"


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
