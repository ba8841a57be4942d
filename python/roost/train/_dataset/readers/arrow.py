"""Reads one column of a Parquet or Arrow file."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from roost._common.errors import InputError, first_line
from roost.train._dataset.formats import Format
from roost.train._dataset.readers.records import MAX_RECORD_CHARACTERS, TOO_LONG, find_field

_MAX_BATCH_ROWS = 64
_BATCH_BYTES = 4 << 20


def read_column(
    raw: io.BufferedReader, path: Path, format: Format, field: str
) -> Iterator[list[str]]:
    """Yields the texts of the column, a few rows at a time."""
    row = 0
    try:
        for values in (_parquet if format is Format.PARQUET else _arrow)(raw, path, field):
            texts = []
            for value in values.to_pylist():
                texts.append(value.decode() if type(value) is bytes else value or "")
                row += 1
                if len(texts[-1]) > MAX_RECORD_CHARACTERS:
                    raise InputError(f"{path}, row {row}, {TOO_LONG}")
            yield texts
    except UnicodeError:
        raise InputError(f"{path}, row {row + 1} or one soon after, is not UTF-8") from None
    except (pyarrow.ArrowException, OSError) as error:
        place = f", row {row + 1} or later," if row else ""
        problem = f"is not readable {format.name.title()}: {first_line(error)}"
        raise InputError(f"{path}{place} {problem}") from None


def _parquet(raw: io.BufferedReader, path: Path, field: str) -> Iterator[Any]:
    with contextlib.closing(
        pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    ) as table:
        column = _text_column(table.schema_arrow, path, field)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        widest = max((each.total_byte_size // (each.num_rows or 1) for each in groups), default=0)
        rows = min(_MAX_BATCH_ROWS, 1 + _BATCH_BYTES // (widest or 1))
        for batch in table.iter_batches(rows, columns=[column], use_threads=False):
            yield batch.column(0)


def _arrow(raw: io.BufferedReader, path: Path, field: str) -> Iterator[Any]:
    """Arrow's file format and its stream format, which `datasets` writes, share one suffix."""
    if raw.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(raw)
    column = _text_column(reader.schema, path, field)
    for batch in batches:
        batch.validate(full=True)  # Nothing else checks the offsets of a damaged file.
        for start in range(0, len(batch), _MAX_BATCH_ROWS):
            yield batch.column(column).slice(start, _MAX_BATCH_ROWS)


def _text_column(schema: Any, path: Path, field: str) -> str:
    try:
        column = schema.field(find_field(field, schema.names, "column"))
    except ValueError as error:
        raise InputError(f"{path} {error}") from None
    kind = column.type.value_type if pyarrow.types.is_dictionary(column.type) else column.type
    if not str(kind).removeprefix("large_").startswith(("string", "binary", "null")):
        raise InputError(f"{path} has {column.type} in {field!r}, not a text; see --text-field")
    return str(column.name)
