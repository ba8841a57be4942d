"""Finds out when a SLURM job is so close to its time limit that training has to checkpoint."""

from __future__ import annotations

import math
import time

from roost._common.stderr import warn
from roost.job.slurm._commands import Slurm

MAX_MARGIN_SECONDS = 300
REREAD_SECONDS = 60  # The limit may be changed.


class TimeLimit:
    """SLURM's own --signal may be a minute early, and is set before the limit is known."""

    def __init__(self, job: int, margin_seconds: int | None = None) -> None:
        self._job, self._given_margin = job, margin_seconds
        self.margin_seconds: int | None = None
        """None until a limit has been read."""
        self._near_at, self._read_at = math.inf, -math.inf
        self._last_error = ""
        self._read()

    def is_near(self) -> bool:
        if time.monotonic() > min(self._near_at, self._read_at + REREAD_SECONDS):
            self._read()
        return time.monotonic() > self._near_at

    def _read(self) -> None:
        self._read_at = time.monotonic()
        try:
            status = Slurm().status(self._job)
        except ConnectionError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                warn(f"cannot read the time limit: {error}")
            return
        if status.limit_seconds is None:
            self._near_at = math.inf
            return
        self.margin_seconds = self._given_margin
        if self.margin_seconds is None:
            self.margin_seconds = min(MAX_MARGIN_SECONDS, status.limit_seconds // 4)
        self._near_at = self._read_at + (status.seconds_left or 0) - self.margin_seconds
