"""Reads JSON records as a stream: one after another, as in JSON Lines, or in an array."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from roost._launch.options import InputError
from roost.train._fields import LONGEST_RECORD, TOO_LONG, index_of

# Objects become tuples of pairs, so that a key that comes twice is seen. Only texts are of use.
_decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float, strict=False).raw_decode
_KINDS = {tuple: "an object", list: "a list", float: "a number", bool: "true or false"}
# Files that were joined each bring their own byte-order mark.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")


def json_texts(blocks: Iterable[str], path: Path, field: str) -> Iterator[str]:
    text, start, line = "", 0, 1  # The next record is at text[start], and text[0] is on that line.
    is_in_array = has_strings = False
    try:
        for block in itertools.chain(blocks, [""]):
            line += text.count("\n", 0, start)
            text, start = text[start:] + block, 0
            while found := _NEXT_VALUE.search(text, start):
                start = found.start()
                # A second array of strings would be a table's row.
                if found[0] == ("]" if is_in_array else None if has_strings else "["):
                    is_in_array, start = not is_in_array, start + 1
                elif (decoded := _record_at(text, start, is_whole=not block)) is None:
                    break
                else:
                    has_strings |= found[0] == '"'
                    yield _text_of(decoded[0], field)
                    start = decoded[1]
            else:
                start = len(text)
        if is_in_array:
            raise ValueError("ends within an array; the file is cut short")
    except ValueError as error:
        line += text.count("\n", 0, start)
        raise InputError(f"{path}, line {line}, {error}") from None


def _record_at(text: str, start: int, is_whole: bool) -> tuple[Any, int] | None:
    """With its end. None if more of the file may complete it."""
    if text[start] == "[":
        raise ValueError("has a list where a record should be; save each record as an object")
    if text[start] not in '{"':
        raise ValueError(
            f"is no JSON object, but {text[start : start + 20]!r}; remove that, or if the file is "
            "plain text, end its name in .txt"
        )
    try:
        record, end = _decode(text, start)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except json.JSONDecodeError as error:
        if not is_whole and len(text) - start <= LONGEST_RECORD:
            return None
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        if end - start <= LONGEST_RECORD:
            rest = text[error.pos : error.pos + 20]
            place = repr(rest) if rest else "the end of the file"
            raise ValueError(f"is not JSON: {error.msg.removesuffix(' at')} at {place}") from None
    if end - start > LONGEST_RECORD:
        raise ValueError(TOO_LONG)
    return record, end


def _text_of(record: Any, field: str) -> str:
    text = record
    if type(record) is tuple and len(record) == 1 and record[0][0] == field:  # The usual case.
        text = record[0][1]
    elif type(record) is tuple:
        try:
            text = record[index_of(field, [key for key, _ in record], "key")][1]
        except ValueError as error:
            lists = [key for key, v in record if type(v) is list and v and type(v[0]) is tuple]
            hint = f", or if {lists[0]!r} has the records, save that array alone" if lists else ""
            raise ValueError(f"{error}{hint}") from None
    if type(text) is not str:
        if text is None:
            return ""
        raise ValueError(f"has {_KINDS[type(text)]} in {field!r}, not a text; see --text-field")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):04x}"
            raise ValueError(f"has half of a surrogate pair, {half}; mend or remove it") from None
    return text
