"""Checks the timeouts that users give."""

import math


def check_seconds(seconds: float, name: str = "the timeout") -> float:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, not {seconds}")
    return seconds
