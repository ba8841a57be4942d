"""Declares a setting once, for its flag, its key in a config file, and its record in the log."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import click

from roost._common.errors import InputError as InputError
from roost._common.errors import require as require

T = TypeVar("T")


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expands `~`, and refuses a URL, even one whose `//` Path has already turned into `/`."""
    if re.match(r"\s*[A-Za-z][\w+.:-]+:/", os.fspath(name)):
        raise InputError(
            f"{os.fspath(name)} is a URL, and Roost needs a path here; give one on a local or "
            "shared file system"
        )
    # Path.expanduser would raise for a name such as ~notes.txt, since there is no such user.
    return Path(os.path.expanduser(name))  # noqa: PTH111


class Number(click.ParamType):  # type: ignore[type-arg]
    """A number in a range. Unlike click's ranges it refuses NaN, bools, and 1.5 as an integer."""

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
    """Declares a dataclass field and its flag. The flag may repeat if the default is a tuple."""
    metadata = {"type": kind, "help": help, "metavar": metavar, "aliases": aliases}
    return dataclasses.field(default=default, metadata=metadata)
