"""Declares a setting once, for its flag, its key in a config file, and its record in the log."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import click

T = TypeVar("T")


class InputError(Exception):
    """Something that the user gave is wrong. The message is one line, and says what to do."""


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expands `~`, and refuses a URL, also one of which Path has dropped a slash."""
    if re.match(r"\s*[A-Za-z][\w+.:-]+:/", os.fspath(name)):
        raise InputError(
            f"{os.fspath(name)} is a URL, and Roost needs a path here; give one on a local or "
            "shared file system"
        )
    # Path.expanduser raises for a name that only looks like somebody's home.
    return Path(os.path.expanduser(name))  # noqa: PTH111


class Number(click.ParamType):  # type: ignore[type-arg]
    """Unlike click's own ranges it refuses NaN, and a fraction or a bool from a config file."""

    def __init__(self, kind: type[int] | type[float], least: float, most: float = math.inf) -> None:
        self.name = "n" if kind is int else "x"
        self._kind, self._least, self._most = kind, least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            number = self._kind(str(value))
        except ValueError:
            number = math.nan
        if self._least <= number <= self._most and number != math.inf:
            return number
        noun = "a whole number" if self._kind is int else "a number"
        if self._most == math.inf:
            problem = f"expected {noun} of at least {self._least}"
        else:
            problem = f"expected {noun} from {self._least} to {self._most}"
        raise click.BadParameter(f"{problem}, not {value!r}", ctx, param)


def option(
    default: T, kind: Any, help: str, metavar: str | None = None, aliases: tuple[str, ...] = ()
) -> T:
    """A dataclass field with a flag of the same name. If the default is a tuple, it may repeat."""
    metadata = {"type": kind, "help": help, "metavar": metavar, "aliases": aliases}
    return dataclasses.field(default=default, metadata=metadata)


def require(*packages: str, extra: str = "train") -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"{package} is missing; pip install {package}, or get all of the [{extra}] extra "
                f"with pip install '.[{extra}]' in Roost's checkout"
            )
