"""Reads facts about this machine and its processes from the kernel."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class ProcessStatus(NamedTuple):
    state: str
    """The kernel's letter for it, such as T for stopped and Z for a zombie."""
    birth: int
    """When it started, in clock ticks since boot. This tells processes with one pid apart."""


def status_of(pid: int) -> ProcessStatus | None:
    """Returns None if there is no such process."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return ProcessStatus(fields[0].decode(), int(fields[19])) if fields else None


def is_stopped(pid: int) -> bool:
    return (status := status_of(pid)) is not None and status.state == "T"


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
