"""Reads one column of a table that was saved as text."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from roost._launch.options import InputError
from roost.train._fields import LONGEST_RECORD, TOO_LONG, index_of, is_same_name

_DELIMITERS = ",;\t|"
# A single column does not show its delimiter, and any of the others may be unquoted in it.
_NO_DELIMITER = "\x1f"
_MOST_LINES_OF_TITLE = 20
_LONGEST_HEADER = 1 << 16
_HOW_TO_QUOTE = "put a cell with delimiters, quotes or line ends in quotes, and double its own"


def csv_texts(blocks: Iterable[str], path: Path, field: str) -> Iterator[str]:
    csv.field_size_limit(LONGEST_RECORD)
    lines = _lines(blocks)
    line = 1  # On which the current row begins.
    try:
        head = list(itertools.islice(lines, _MOST_LINES_OF_TITLE))
        if not any(map(str.strip, head)) and len(head) < _MOST_LINES_OF_TITLE:
            return
        above, delimiter = _find_header(head, field)
        line += above
        rows = csv.reader(
            itertools.chain(head[above:], lines),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in head[above],
            strict=True,
        )
        header = next(rows)
        column = index_of(field, header, "column")
        width = max(index for index, name in enumerate(header, 1) if name.strip())
        line = above + rows.line_num + 1
        for row in rows:
            # Files that were joined each bring their own header.
            if row != header and any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[width:])):
                    cells = f"{len(row)} cell{'s' * (len(row) > 1)}"
                    raise ValueError(f"has {cells}, and the header {width}; {_HOW_TO_QUOTE}")
                yield row[column]
            line = above + rows.line_num + 1
    except csv.Error as error:
        problem = f"is cut short or wrongly quoted ({error}); {_HOW_TO_QUOTE}".replace("\t", "\\t")
        problem = TOO_LONG if "field limit" in problem else problem
        raise InputError(f"{path}, line {line}, {problem}") from None
    except ValueError as error:
        raise InputError(f"{path}, line {line}, {error}") from None


def is_header(line: str, field: str) -> bool:
    """Of several columns. A sentence would have spaces after its commas."""
    tables = (_cells(line, each) for each in _DELIMITERS if f"{each} " not in line)
    return any(len(row) > 1 and any(is_same_name(name, field) for name in row) for row in tables)


def _find_header(head: list[str], field: str) -> tuple[int, str]:
    """The number of lines above it, and its delimiter. Without the field, it is the first line."""
    for number, line in enumerate(head):
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            if any(is_same_name(name, field) for name in _cells(line, delimiter)):
                # A title is narrower than the table. Else this is a row that says "text".
                widest = max((_width(each) for each in head[:number]), default=0)
                if widest < max(_width(line), 2):
                    return number, delimiter
    number = next((number for number, line in enumerate(head) if line.strip()), 0)
    return number, max(_DELIMITERS, key=lambda each: len(_cells(head[number], each)))


def _width(line: str) -> int:
    """The cells that are filled, under the delimiter that gives the most of them."""
    return max(sum(map(bool, map(str.strip, _cells(line, each)))) for each in _DELIMITERS)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from (line.removeprefix("\ufeff") + "\n" for line in lines)
        if len(unfinished) > LONGEST_RECORD:
            raise ValueError(TOO_LONG)
    yield unfinished
