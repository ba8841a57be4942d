"""Turns amounts per step into amounts per second."""

from __future__ import annotations

import math
from collections import deque

# Events are stamped as they reach the log, sometimes several at once, so a quick step's own
# duration is mostly noise.
_WINDOW_SECONDS = 1.0
_LEAST_SECONDS = 0.25
_MAX_MARKS = 4096


class Rate:
    def __init__(self) -> None:
        self._marks: deque[tuple[float, float]] = deque(maxlen=_MAX_MARKS)  # Time and total.
        self._step = 0
        self._total = 0.0

    def add(self, step: int, time: float, amount: float) -> float | None:
        """The rate of late. Steps that logged nothing are taken to be like this one."""
        if step <= self._step or not math.isfinite(amount):
            return None
        self._total += amount * (step - self._step)
        self._step, marks = step, self._marks
        marks.append((time, self._total))
        while len(marks) > 2 and time - marks[1][0] >= _WINDOW_SECONDS:
            marks.popleft()
        since, before = marks[0]
        return (self._total - before) / (time - since) if time - since >= _LEAST_SECONDS else None
