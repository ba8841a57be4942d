"""One number's values, by step."""

from __future__ import annotations

import bisect
from array import array


class Series:
    def __init__(self) -> None:
        self.steps = array("q")  # Rising.
        self.values = array("d")  # NaN for what was not finite.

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
