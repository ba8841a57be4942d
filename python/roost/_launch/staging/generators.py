"""Notices the Python files that change while a program that the script has started runs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

_HEAD_BYTES = 500
_HEADER = re.compile(
    rb"(?im)^#(\W*(auto-?|code |file )?generated\b|.*(automatically generated|do not edit))"
)
_SCRIPT_OF_PYTHON = re.compile(r"python.*?\.py\b")


def watch_programs(
    files: Callable[[], Iterable[str]], on_change: Callable[[str, str], None]
) -> None:
    """`on_change` gets a file and the command, before the script learns that this has ended."""
    system = os.system

    def begin(command: object) -> Callable[[], None]:
        before = set(_stamps(files()))

        def end() -> None:
            for path, *_ in before - set(_stamps(path for path, *_ in before)):
                on_change(path, str(command))

        return end

    @functools.wraps(system)
    def watched_system(command: Any) -> int:
        end, status = begin(command), system(command)
        end()
        return status

    # Popen sets it to None before the start. Every way to wait sets it again, also asyncio's.
    def set_returncode(process: subprocess.Popen[Any], code: int | None) -> None:
        if code is None:
            vars(process)["_roost_end"] = begin(getattr(process, "args", ""))
        elif end := vars(process).pop("_roost_end", None):
            end()
        vars(process)["returncode"] = code

    popen: Any = subprocess.Popen
    popen.returncode = property(lambda process: vars(process).get("returncode"), set_returncode)
    os.system = watched_system


def is_named_in(command: str, path: str) -> bool:
    """Other than as the script that it runs."""
    arguments = _SCRIPT_OF_PYTHON.sub("", command)
    return re.search(rf"\b{re.escape(Path(path).name)}\b", arguments) is not None


def says_it_is_generated(source: bytes) -> bool:
    return _HEADER.search(source[:_HEAD_BYTES]) is not None


def _stamps(paths: Iterable[str]) -> Iterator[tuple[str, int, int, int]]:
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            yield path, status.st_ino, status.st_size, status.st_ctime_ns
