"""Shows how far a long preparation has come: as a bar on a terminal, and else as lines."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.progress import DownloadColumn, Progress

from roost._common.output import say

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def metering(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the bytes that are done."""
    if sys.stdout.isatty():
        with Progress(*Progress.get_default_columns(), DownloadColumn(), transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    shown_at = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            say(f"{title}: {done / max(total, 1):.0%} of {total / 1e6:,.0f} MB")

    yield show
