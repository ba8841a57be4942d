"""The error for a user's mistakes, and helpers that word it."""

from __future__ import annotations

import importlib.util


class InputError(Exception):
    """Something that the user gave is wrong. The message is one line, and says what to do."""


def require(*packages: str, extra: str = "train") -> None:
    """Raises InputError unless these packages, which that extra of Roost brings, are installed."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"{package} is missing; pip install {package}, or get all of the [{extra}] extra "
                f"with pip install '.[{extra}]' in Roost's checkout"
            )


def first_line(error: Exception) -> str:
    """Shortens a library's error so that it fits into the one line of an InputError."""
    return (str(error).strip() or repr(error)).splitlines()[0]
