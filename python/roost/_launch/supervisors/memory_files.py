"""Files that recovery needs, and that a full or read-only disk must therefore not hold."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

_CLOSE_ON_EXEC = 1


@dataclass(frozen=True)
class MemoryFile:
    """Lives as long as the process that made it. The user's other processes on its host see it."""

    pid: int
    descriptor: int
    inode: int

    @classmethod
    def make(cls, name: str) -> MemoryFile:
        # Some builds of Python lack os.memfd_create.
        libc = ctypes.CDLL(None, use_errno=True)
        if (descriptor := libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(os.getpid(), descriptor, os.fstat(descriptor).st_ino)

    @property
    def path(self) -> Path:
        return Path(f"/proc/{self.pid}/fd/{self.descriptor}")

    def size(self) -> int:
        """Raises OSError once its process is gone, also if another has got that pid."""
        if (facts := self.path.stat()).st_ino != self.inode:
            raise ProcessLookupError(self.pid)
        return facts.st_size
