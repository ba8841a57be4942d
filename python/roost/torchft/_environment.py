"""The variables that stand in for a Manager's arguments, or override them."""

from __future__ import annotations

import os
from datetime import timedelta


def number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else default


def duration(variable: str, argument: timedelta) -> timedelta:
    if not isinstance(argument, timedelta):
        raise TypeError(f"a timeout must be a timedelta, not {argument!r}")
    seconds = number(variable, -1)
    return argument if seconds < 0 else timedelta(seconds=seconds)
