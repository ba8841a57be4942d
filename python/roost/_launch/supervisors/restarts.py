"""When to restart, and when to stop because the fault is a bug."""

from __future__ import annotations

from collections import deque

from roost._run.events import Fault

_MAX_RESTARTS_IN_A_ROW = 10
_MAX_STEPS_WITH_ONE_EXCEPTION = 3
_REPEAT_WINDOW_SECONDS = 600


class RestartBudget:
    """For one process that keeps failing without getting anything done."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def reset(self) -> None:
        self._in_a_row = 0

    def next_delay(self, cost: int = 1) -> float | None:
        """Seconds to wait before the next start, or None to give up. The first is immediate."""
        self._in_a_row += cost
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
        lately = [
            seen
            for time, seen in self._recent
            if seen.origin == fault.origin and now - time < _REPEAT_WINDOW_SECONDS
        ]
        self._recent.append((now, fault))
        # One bad GPU raises the same as a program that does not fit, or has a wrong kernel.
        places = {(seen.replica, seen.host, seen.gpu) for seen in (*lately, fault)}
        if fault.gpu is not None and len(places) == 1:
            return None
        for seen in lately:
            # Outside a share every replica runs the same code, so only a restart is another try.
            at = fault.position
            in_share = at is not None and (at.share is not None or at.in_once)
            if seen.position == fault.position and (in_share or seen.replica == fault.replica):
                return seen
        steps = {seen.position and seen.position.step for seen in (*lately, fault)}
        return lately[0] if len(steps) >= _MAX_STEPS_WITH_ONE_EXCEPTION else None
