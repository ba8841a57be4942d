"""Reads an event log that may still be growing, a chunk at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

_CHUNK_BYTES = 1 << 20
_MAX_LINE_BYTES = 16 << 20
# A log counts as replaced if its first bytes, or those before the offset, have changed. The first
# hold the time and the run's id, and nearly any edit in between moves the others.
_COMPARED_BYTES = 256
# A name that is not UTF-8 is logged with lone surrogates, which orjson refuses. The group matches
# the escape of one. Escaped backslashes and whole pairs are matched only to pass over them.
_LONE_SURROGATE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))")


class LogReplaced(Exception):
    """The file is not the one that has been read so far."""


class LogReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._head = self._tail = b""
        self._partial_line = b""
        self.offset = 0
        self.size = 0

    def read(self, until: int | None = None) -> Iterator[Any] | None:
        """Returns the values of the next lines before that offset, or None if nothing is new.

        A line that cannot be parsed gives None. An incomplete last line is kept for a later call.
        """
        with self._path.open("rb") as log:
            head, self.size = log.read(_COMPARED_BYTES), os.fstat(log.fileno()).st_size
            log.seek(self.offset - len(self._tail))
            if log.read(len(self._tail)) != self._tail or not head.startswith(self._head):
                raise LogReplaced
            self._head = head
            end = self.size if until is None else min(until, self.size)
            chunk = log.read(min(max(end - self.offset, 0), _CHUNK_BYTES))
        if not chunk:
            return None
        self.offset += len(chunk)
        self._tail = (self._tail + chunk[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
        whole, _, rest = (self._partial_line + chunk).rpartition(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            rest = b"too long"  # Whatever follows this, the line will not parse.
        # No part of an object is valid JSON, so a last line that parses lacks only its newline.
        elif self.offset == end and isinstance(next(_values_in(rest), None), dict):
            whole, rest = whole + b"\n" + rest, b""
        self._partial_line = rest
        return _values_in(whole)


def _values_in(lines: bytes) -> Iterator[Any]:
    """A lone surrogate becomes the text of its escape, which is how it would be shown anyway."""
    text = _LONE_SURROGATE.sub(
        lambda found: "\\" + found[0] if found[1] else found[0],
        lines.decode("utf-8-sig", "replace"),
    )
    for line in filter(str.strip, text.split("\n")):
        try:
            yield orjson.loads(line)
        except orjson.JSONDecodeError:
            yield None
