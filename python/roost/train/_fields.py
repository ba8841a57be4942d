"""Finds the text in a record, whatever its format."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

LONGEST_RECORD = 16 << 20
TOO_LONG = f"is longer than {LONGEST_RECORD:,} characters, the limit for a record; split it"


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    """Files that were joined each bring a byte-order mark, which goes. Raises ValueError."""
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from (line.lstrip("\ufeff") + "\n" for line in lines)
        if len(unfinished) > LONGEST_RECORD:
            raise ValueError(TOO_LONG)
    yield unfinished.lstrip("\ufeff")


def is_same_name(one: str, other: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).strip().casefold() for each in (one, other))
    return first == second


def index_of(field: str, names: Sequence[str], noun: str) -> int:
    """The very name, or else one that differs only in case or spaces. Raises ValueError."""
    if names.count(field) == 1:
        return names.index(field)
    found = [index for index, name in enumerate(names) if is_same_name(name, field)]
    if len(found) == 1:
        return found[0]
    if found:
        spellings = " and ".join(repr(names[index]) for index in found[:2])
        raise ValueError(f"has both {spellings}; it is not clear which is the text")
    listing = ", ".join(repr(name[:40]) for name in names[:8]) + ", ..." * (len(names) > 8)
    near = difflib.get_close_matches(field, names[:100], n=1)
    remedy = f"did you mean --text-field {near[0]}?" if near else "choose one with --text-field"
    if field.partition(".")[0] in names:
        remedy = "--text-field cannot reach into an object"
    raise ValueError(f"has no {noun} {field!r}, but {listing or 'none at all'}; {remedy}")
