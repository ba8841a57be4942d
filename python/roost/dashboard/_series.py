"""The values of one metric by step, and rates that are derived from them."""

from __future__ import annotations

import bisect
import math
from array import array
from collections import deque

# Events get their times as they reach the log, sometimes several at once. The duration of one quick
# step is therefore mostly noise, and a rate is taken over a window.
_WINDOW_SECONDS = 1.0
_MIN_WINDOW_SECONDS = 0.25
_MAX_SAMPLES = 4096


class Series:
    def __init__(self) -> None:
        self.steps = array("q")  # These are in ascending order.
        self.values = array("d")  # NaN stands for any value that was not finite.

    def put(self, step: int, value: float) -> None:
        steps = self.steps
        if not steps or step > steps[-1]:
            steps.append(step)
            self.values.append(value)
        elif steps[index := bisect.bisect_left(steps, step)] == step:
            self.values[index] = value
        else:  # A new leader's report has overtaken the old one's.
            steps.insert(index, step)
            self.values.insert(index, value)

    def keep_until(self, step: int) -> None:
        count = bisect.bisect_right(self.steps, step)
        del self.steps[count:], self.values[count:]


class Rate:
    """Turns amounts per step into amounts per second."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)  # Time and total.
        self._step = 0
        self._total = 0.0

    def add(self, step: int, time: float, amount: float) -> float | None:
        """Returns the recent rate, if there is one. Steps without an amount count like this one."""
        if step <= self._step or not math.isfinite(amount):
            return None
        self._total += amount * (step - self._step)
        self._step, samples = step, self._samples
        samples.append((time, self._total))
        while len(samples) > 2 and time - samples[1][0] >= _WINDOW_SECONDS:
            samples.popleft()
        since, before = samples[0]
        seconds = time - since
        return (self._total - before) / seconds if seconds >= _MIN_WINDOW_SECONDS else None
