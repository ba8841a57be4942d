"""What the readers of all formats of records share.

Their ValueErrors hold the second half of a sentence. A reader adds the file and the line in front.
"""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

MAX_RECORD_CHARACTERS = 16 << 20
TOO_LONG = f"is longer than {MAX_RECORD_CHARACTERS:,} characters, the limit for a record; split it"


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yields the lines. Concatenated files leave a U+FEFF where each began, which is dropped."""
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from (line.lstrip("\ufeff") + "\n" for line in lines)
        if len(unfinished) > MAX_RECORD_CHARACTERS:
            raise ValueError(TOO_LONG)
    yield unfinished.lstrip("\ufeff")


def is_same_name(one: str, other: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).strip().casefold() for each in (one, other))
    return first == second


def find_field(field: str, names: Sequence[str], noun: str) -> int:
    """Returns the index of that name, or else of the one that differs only in case or spaces."""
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
