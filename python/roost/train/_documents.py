"""Reads the documents of a data file, in bounded memory."""

from __future__ import annotations

import contextlib
import difflib
import gzip
import io
import json
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from roost._launch.options import InputError, require
from roost._launch.text_files import decode_blocks, open_regular
from roost.train._files import DataFile, Format
from roost.train._sources import first_line

LONGEST_RECORD = 16 << 20
DEEPEST_NESTING = 64
_TOO_LONG = "is longer than 16,777,216 characters, the limit for a record; split it"
_MOST_ROWS_AT_ONCE = 64
_BYTES_AT_ONCE = 4 << 20
# Objects become tuples of pairs, so that a key that comes twice is seen. Only texts are of use.
_decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float, strict=False).decode
_KINDS = {tuple: "an object", list: "a list", float: "a number", bool: "true or false"}

Document = Iterable[str]
"""Its text in blocks, or one string. It must be read before the next."""


def documents_of(
    file: DataFile, field: str, on_progress: Callable[[float], None]
) -> Iterator[Document]:
    """`on_progress` gets the fraction of the file that has been read."""
    with open_regular(file.path) as raw:
        if file.format is Format.PARQUET:
            yield from _rows(raw, file.path, field, on_progress)
            return
        size = max(file.path.stat().st_size, 1)
        blocks = _unpacked_blocks(raw, file.path, lambda: on_progress(raw.tell() / size))
        if file.format is Format.TEXT:
            yield _trimmed(_unless_records(blocks, file.path, field))
        else:
            yield from _records(blocks, file.path, field)


def _unpacked_blocks(
    raw: io.BufferedReader, path: Path, on_block: Callable[[], None]
) -> Iterator[str]:
    """The first bytes tell whether it is packed, since names are often wrong about that."""
    start, line = raw.peek(4)[:4], 1
    stream: Any = raw
    if start[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=raw)
    elif start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":  # Or a skippable frame.
        require("pyarrow")
        import pyarrow

        stream = pyarrow.CompressedInputStream(raw, "zstd")
    try:
        for block in decode_blocks(raw if stream is raw else io.BufferedReader(stream), path):
            on_block()
            line += block.count("\n")
            yield block
    except (OSError, EOFError, zlib.error) as error:
        problem = "cannot be read" if stream is raw else "is damaged or cut short"
        raise InputError(f"{path}, line {line} or later, {problem}: {first_line(error)}") from None


def _unless_records(blocks: Iterator[str], path: Path, field: str) -> Iterator[str]:
    first = next(blocks, "")
    with contextlib.suppress(ValueError):
        if (line := first.lstrip().partition("\n")[0]) and _text_in(line, field):
            raise InputError(
                f"{path}, line 1, is a record; name the file as JSON Lines, with .jsonl"
            )
    yield first
    yield from blocks


def _trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """Without blank lines at its ends, and with one final newline."""
    blank: list[str] = []
    has_begun = False
    for block in blocks:
        if body := block.rstrip():
            text = "".join(blank) + body
            yield text if has_begun else text[text.rfind("\n", 0, -len(text.lstrip())) + 1 :]
            has_begun, blank = True, []
        blank.append(block[len(body) :])
    if has_begun:
        yield "\n"


def _records(blocks: Iterable[str], path: Path, field: str) -> Iterator[str]:
    number, unfinished = 0, ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from _texts(lines, number, path, field)
        number += len(lines)
        if len(unfinished) > LONGEST_RECORD:
            raise InputError(f"{path}, line {number + 1}, {_too_long(unfinished)}")
    yield from _texts([unfinished], number, path, field)


def _too_long(line: str) -> str:
    return _not_an_object(line) if line.lstrip().startswith("[") else _TOO_LONG


def _texts(lines: Sequence[str], before: int, path: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(lines, before + 1):
        # Files that were joined each bring their own mark.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield _text_in(line, field)
            except ValueError as error:
                raise InputError(f"{path}, line {number}, {error}") from None


def _text_in(line: str, field: str) -> str:
    if len(line) > LONGEST_RECORD:
        raise ValueError(_too_long(line))
    if line[0] != "{" or line == "{":
        raise ValueError(_not_an_object(line))
    too_deep = f"is nested more than {DEEPEST_NESTING} deep, the limit for a record"
    try:
        record = _decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if len(record) == 1 and record[0][0] == field and type(record[0][1]) is str:
        text = record[0][1]
    else:
        if _depth_of(record) > DEEPEST_NESTING:
            raise ValueError(too_deep)
        text = record[_index_of(field, [key for key, _ in record], "key")][1]
    if type(text) is not str:
        if text is None:
            return ""
        raise ValueError(f"has {_KINDS[type(text)]} in {field!r}, not a text; see --text-field")
    if "\\ud" in line or "\\uD" in line:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):04x}"
            raise ValueError(f"has half of a surrogate pair, {half}; mend or remove it") from None
    return text


def _not_an_object(line: str) -> str:
    if line.lstrip()[:1] in ("[", "{"):
        remedy = "jq -c '.[]'" if line.lstrip()[0] == "[" else "jq -c ."
        return (
            f"is not JSON Lines, which has one whole object on each line; convert it with {remedy}"
        )
    return "is no JSON object; give plain text in a file whose name ends in .txt"


def _depth_of(record: tuple[Any, ...]) -> int:
    depth = 0
    level: list[Any] = [record]
    while level and depth <= DEEPEST_NESTING:
        depth += 1
        values = (
            v for each in level for v in (each if type(each) is list else (v for _, v in each))
        )
        level = [value for value in values if type(value) in (tuple, list)]
    return depth


def _index_of(field: str, names: Sequence[str], noun: str) -> int:
    """The very name, or else one that differs only in case or spaces."""
    if names.count(field) == 1:
        return names.index(field)

    def plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).strip().casefold()

    found = [index for index, name in enumerate(names) if plain(name) == plain(field)]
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


def _rows(
    raw: io.BufferedReader, path: Path, field: str, on_progress: Callable[[float], None]
) -> Iterator[str]:
    require("pyarrow")
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        with contextlib.closing(
            pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        ) as table:
            column = _text_column(table.schema_arrow, path, field)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            widest = max(
                (each.total_byte_size // (each.num_rows or 1) for each in groups), default=0
            )
            rows = min(_MOST_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // (widest or 1))
            for batch in table.iter_batches(rows, columns=[column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    text = value.decode() if type(value) is bytes else value or ""
                    row += 1
                    if len(text) > LONGEST_RECORD:
                        raise InputError(f"{path}, row {row}, {_TOO_LONG}")
                    yield text
                on_progress(row / table.metadata.num_rows)
    except UnicodeError:
        raise InputError(f"{path}, row {row + 1} or one soon after, is not UTF-8") from None
    except (pyarrow.ArrowException, OSError) as error:
        place = f", row {row + 1} or later," if row else ""
        raise InputError(f"{path}{place} is not readable Parquet: {first_line(error)}") from None


def _text_column(schema: Any, path: Path, field: str) -> str:
    try:
        column = schema.field(_index_of(field, schema.names, "column"))
    except ValueError as error:
        raise InputError(f"{path} {error}") from None
    kind = str((getattr(column.type, "index_type", None) and column.type.value_type) or column.type)
    if not kind.removeprefix("large_").startswith(("string", "binary", "null")):
        raise InputError(f"{path} has {column.type} in {field!r}, not a text; see --text-field")
    return str(column.name)
