"""How a call to a scheduler fails, and how it is tried again.

A JobError is final. A ConnectionError says nothing about the job, which may still be running.
"""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from roost import _core
from roost._common.stderr import warn

_T = TypeVar("_T")

_BUSY_SECONDS = 600


class JobError(_core.RoostError):
    """A job could not be launched, or has ended. The message has the scheduler's own reason."""


class SchedulerBusy(ConnectionError):
    """The scheduler exists, but cannot answer at the moment."""


def import_optional(module: str, package: str) -> Any:
    """Imports what only one scheduler needs, or says which package is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JobError(f"this job needs another package: pip install {package} ({error})") from None


def polling(timeout: float | None, longest_pause: float) -> Iterator[float]:
    """Yields the seconds that have passed: at once, and then after each of its growing pauses."""
    began, pause = time.monotonic(), longest_pause / 50
    while True:
        yield time.monotonic() - began
        if time.monotonic() - began > (timeout or math.inf):
            return
        time.sleep(pause := min(1.5 * pause, longest_pause))


def retry_while_busy(call: Callable[[], _T], timeout: float | None) -> _T:
    """Repeats a call without which a launch would fail, for ten minutes at most."""
    timeout, problem = min(timeout or math.inf, _BUSY_SECONDS), ""
    for _ in polling(timeout, longest_pause=15):
        try:
            return call()
        except SchedulerBusy as error:
            if str(error) != problem:
                problem = str(error)
                warn(f"trying again for up to {timeout:g} s: {problem}")
    raise SchedulerBusy(f"after {timeout:g} s, {problem}")
