"""Reads JSON records as a stream: one on each line, or in an array, or indented."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from roost._common.errors import InputError, first_line, require
from roost._common.text_files import find_surrogate
from roost.train._dataset.readers.records import (
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    find_field,
    split_lines,
)


class _Object:
    """A JSON object. Unlike a dict, it keeps both values of a key that comes twice."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        self.pairs = list(pairs)

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


_decode = json.JSONDecoder(object_pairs_hook=_Object, parse_int=float, strict=False).decode
_KINDS = {_Object: "an object", list: "a list", bool: "true or false"}
_NOT_LINES = re.compile(r"\s*(?:(\[)|\{\s*\n)")
# This matches the first half of a surrogate pair alone, which ijson would silently replace.
_HALF_PAIR = re.compile(r"[^\\](\\\\)*\\ud[89ab]..([^\\]|\\[^u]|\\u[^d]|\\ud[^c-f])", re.IGNORECASE)


def read_json(blocks: Iterator[str], path: Path, field: str, allow_strings: bool) -> Iterator[str]:
    """Yields the text of each record. With `allow_strings`, a string is a record too."""
    first = next(blocks, "")
    whole, number = itertools.chain([first], blocks), 1
    if layout := _NOT_LINES.match(first):
        records = _parse_stream(whole, is_array=bool(layout[1]))
    else:
        records = map(_parse_line, split_lines(whole))
    try:
        for record in records:
            if type(record) is str and not allow_strings:
                raise ValueError(
                    "is a string and no object, as in a list of labels; move the file away, or to "
                    "train on it, give it a --data of its own"
                )
            if record is not None or layout:
                yield _text_of(record, field)
            number += 1
    except ValueError as error:
        raise InputError(f"{path}, {'record' if layout else 'line'} {number}, {error}") from None


def _parse_line(line: str) -> Any:
    """Returns None for a blank line. Unlike ijson, this accepts the NaN that Python writes."""
    if not (line := line.strip()):
        return None
    if len(line) > MAX_RECORD_CHARACTERS:
        raise ValueError(TOO_LONG)
    if line[0] not in '{["':
        raise ValueError("is no JSON object; remove it, or end a plain text's name in .txt")
    try:
        return _decode(line)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise ValueError(f"is not JSON: {problem} at column {error.colno}") from None


def _parse_stream(blocks: Iterable[str], is_array: bool) -> Iterator[Any]:
    require("ijson")
    import ijson

    unfinished = 0  # The characters that were read since the last record.

    def checked() -> Iterator[bytes]:
        nonlocal unfinished
        before = ""
        for block in blocks:
            if unfinished > MAX_RECORD_CHARACTERS:
                raise ValueError(TOO_LONG)
            if _HALF_PAIR.search(before + block):
                raise ValueError("or a later one, has half of a surrogate pair; mend or remove it")
            before, unfinished = block[-64:], unfinished + len(block)
            yield block.encode()

    prefix = "item" if is_array else ""
    try:
        for value in ijson.items(
            ijson.from_iter(checked()), prefix, map_type=_Object, multiple_values=not is_array
        ):
            unfinished = 0
            yield value
    except (ijson.JSONError, UnicodeError) as error:
        raise ValueError(
            f"is cut short or not strict JSON, which has no NaN ({first_line(error)}); mend it, or "
            "save one object on each line"
        ) from None


def _text_of(record: Any, field: str) -> str:
    text = record
    if type(record) is _Object:
        pairs = record.pairs
        try:
            text = pairs[find_field(field, [key for key, _ in pairs], "key")][1]
        except ValueError as error:
            lists = [key for key, v in pairs if type(v) is list and v and type(v[0]) is _Object]
            hint = f", or if {lists[0]!r} has the records, save that array alone" if lists else ""
            raise ValueError(f"{error}{hint}") from None
    elif type(record) is not str and record is not None:
        raise ValueError("is no JSON object; save each record as one")
    if type(text) is not str:
        if text is None:
            return ""
        kind = _KINDS.get(type(text), "a number")
        raise ValueError(f"has {kind} in {field!r}, not a text; see --text-field")
    if not text.isascii() and (index := find_surrogate(text)) >= 0:
        half = f"\\u{ord(text[index]):04x}"
        raise ValueError(f"has half of a surrogate pair, {half}; mend or remove it")
    return text
