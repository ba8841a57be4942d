"""How a job's processes take the signals that ask them to end."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)


def on_hangup(handler: Callable[[int, FrameType | None], object]) -> None:
    """On the main thread: handles SIGHUP, unless it is ignored, as it is under nohup."""
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def take_hangup_for_sigterm() -> None:
    on_hangup(lambda number, frame: signal.raise_signal(signal.SIGTERM))


class Interrupts:
    """While it is entered, the first signal is only noted. A second one has its usual effect."""

    def __init__(self) -> None:
        self._usual: dict[int, Any] = {}
        self._pending: int | None = None

    def __enter__(self) -> None:
        self._usual = {each: signal.getsignal(each) for each in (*_INTERRUPTS, signal.SIGHUP)}
        for number in _INTERRUPTS:
            signal.signal(number, self._note)
        on_hangup(self._note)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def take(self) -> int | None:
        number, self._pending = self._pending, None
        return number

    def _note(self, number: int, frame: object) -> None:
        self._pending = number
        if number == signal.SIGHUP:  # A closing terminal and its shell both send it.
            self._usual[number] = signal.SIG_IGN
        for each in [number] if number == signal.SIGHUP else _INTERRUPTS:
            signal.signal(each, self._usual[each])
