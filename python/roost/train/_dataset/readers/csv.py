"""Reads one column of a CSV or TSV file."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from roost._common.errors import InputError
from roost.train._dataset.readers.records import (
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    find_field,
    is_same_name,
    split_lines,
)

_DELIMITERS = ",;\t|"
# A file of one column does not show its delimiter, so any of those may be unquoted in its cells.
_NO_DELIMITER = "\x1f"
_MAX_HEADER_CHARACTERS = 1 << 12
# This matches an empty row, or the line in which Excel names the delimiter.
_BLANK = re.compile(rf"[\s{_DELIMITERS}]*|sep=.\n")
_QUOTED = re.compile(r'"[^"]*"')
_HOW_TO_QUOTE = "put a cell with delimiters, quotes or line ends in quotes, and double its own"


def read_csv(blocks: Iterable[str], path: Path, field: str) -> Iterator[str]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = split_lines(blocks)
    line = 1  # The one on which the current row begins.
    try:
        for first in lines:
            if not _BLANK.fullmatch(first):
                break
            line += 1
        else:
            return
        above, delimiter = line - 1, _delimiter_of(first, field)
        rows = csv.reader(
            itertools.chain([first], lines),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in _QUOTED.sub("", first),
            strict=True,
        )
        header = next(rows)
        try:
            column = find_field(field, header, "column")
        except ValueError as error:
            raise ValueError(f"{error} (the header must be the first line)") from None
        width = max(index for index, name in enumerate(header, 1) if name.strip())
        line = above + rows.line_num + 1
        for row in rows:
            # Concatenated files repeat the header. With one column, such a row may be a text.
            if (row != header or width == 1) and any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[width:])):
                    cells = f"{len(row)} cell{'s' * (len(row) > 1)}"
                    raise ValueError(f"has {cells}, and the header {width}; {_HOW_TO_QUOTE}")
                if delimiter == "\t" and _has_rows(row[column], width):
                    raise ValueError(f"has a quote that swallows the rows below; {_HOW_TO_QUOTE}")
                yield row[column]
            line = above + rows.line_num + 1
    except csv.Error as error:
        problem = f"is cut short or wrongly quoted ({error}); {_HOW_TO_QUOTE}".replace("\t", "\\t")
        problem = TOO_LONG if "field limit" in problem else problem
        raise InputError(f"{path}, line {line}, {problem}") from None
    except ValueError as error:
        raise InputError(f"{path}, line {line}, {error}") from None


def _has_rows(cell: str, width: int) -> bool:
    """Whether a cell holds whole rows, as after a stray quote in TSV that has no quoting."""
    between = cell.split("\n")[1:-1]
    is_indented = all(line.startswith("\t") for line in between)
    return width > 1 and not is_indented and {line.count("\t") for line in between} == {width - 1}


def is_header(line: str, field: str) -> bool:
    """Whether a line names the field among several columns. Prose has spaces after its commas."""
    return any(
        f"{each} " not in line and any(is_same_name(name, field) for name in _columns(line, each))
        for each in _DELIMITERS
    )


def _delimiter_of(header: str, field: str) -> str:
    """Picks the delimiter under which the header has the field, as in "text;price, net"."""

    def fit(delimiter: str) -> tuple[bool, bool, int]:
        names = _columns(header, delimiter)
        has_field = any(is_same_name(name, field) for name in names)
        return has_field, bool(names) and f"{delimiter} " not in header, len(names)

    return max(_NO_DELIMITER + _DELIMITERS, key=fit)


def _columns(header: str, delimiter: str) -> list[str]:
    """Returns the names in the header if there are several, and else none."""
    line = header[:_MAX_HEADER_CHARACTERS]
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return names if len(names) > 1 else []
