"""Reads an event log that may still be growing, a piece at a time."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import orjson

_PIECE_BYTES = 1 << 20
_MAX_LINE_BYTES = 16 << 20
_HEAD_BYTES = 256  # The time and the run's id are in these.
_TAIL_BYTES = 256  # An edit further up nearly always moves these.


class LogReplaced(Exception):
    """The file is no longer the one that has been read so far."""


class LogReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._head = b""
        self._tail = b""  # What comes before the offset.
        self._unfinished = b""
        self._is_skipping = False  # To the end of a line that is too long.
        self.offset = 0
        self.size = 0

    def read(self, until: int | None = None) -> list[Any] | None:
        """What the next lines hold, with None for a broken one. None if there is nothing new."""
        with self._path.open("rb") as log:
            head, self.size = log.read(_HEAD_BYTES), os.fstat(log.fileno()).st_size
            log.seek(self.offset - len(self._tail))
            if log.read(len(self._tail)) != self._tail or not head.startswith(self._head):
                raise LogReplaced
            self._head = head
            end = self.size if until is None else min(until, self.size)
            piece = log.read(min(max(end - self.offset, 0), _PIECE_BYTES))
        if not piece:
            return None
        self.offset += len(piece)
        self._tail = (self._tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        *lines, self._unfinished = (self._unfinished + piece).split(b"\n")
        if self._is_skipping and lines:
            self._is_skipping, lines[0] = False, b"too long"
        events = [_parse(line) for line in lines if line and not line.isspace()]
        if self._is_skipping or len(self._unfinished) > _MAX_LINE_BYTES:
            self._is_skipping, self._unfinished = True, b""
        # No part of an object is valid JSON, so a last line that parses lacks only its newline.
        elif self.offset == end and isinstance(last := _parse(self._unfinished), dict):
            self._unfinished = b""
            events.append(last)
        return events


def _parse(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:  # Slower, but takes the lone surrogates of a name that is not UTF-8.
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
