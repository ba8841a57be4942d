"""When to restart, and when to stop because the fault is a bug."""

from __future__ import annotations

from collections import deque

from roost._launch.events import Fault

_MAX_RESTARTS_IN_A_ROW = 10
_MAX_REPEATS = 5
_REPEAT_WINDOW_SECONDS = 600


class RestartBudget:
    """For one process that keeps failing without getting anything done."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def reset(self) -> None:
        self._in_a_row = 0

    def next_delay(self) -> float | None:
        """Seconds to wait before the next start, or None to give up. The first is immediate."""
        self._in_a_row += 1
        if self._in_a_row > _MAX_RESTARTS_IN_A_ROW:
            return None
        return min(0.02 * (2.0 ** (self._in_a_row - 1) - 1), 2.0)


class BugDetector:
    """Tells an exception that every try will meet from one that a restart cures."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Fault]] = deque(maxlen=1024)

    def earlier_twin(self, fault: Fault, now: float) -> Fault | None:
        """The first occurrence of this exception, if its return shows it to be a bug."""
        if fault.origin is None:
            return None
        twins = [(time, seen) for time, seen in self._recent if seen.origin == fault.origin]
        self._recent.append((now, fault))
        for _, seen in twins:
            if (seen.step, seen.share) == (fault.step, fault.share):
                return seen
        lately = [seen for time, seen in twins if now - time < _REPEAT_WINDOW_SECONDS]
        return lately[0] if len(lately) + 1 >= _MAX_REPEATS else None
