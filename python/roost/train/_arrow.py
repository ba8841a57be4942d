"""Reads one column of a Parquet or Arrow file. Only these formats import pyarrow."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from roost._common.options import InputError
from roost.train._fields import LONGEST_RECORD, TOO_LONG, index_of
from roost.train._formats import Format
from roost.train._sources import first_line

_MOST_ROWS_AT_ONCE = 64
_BYTES_AT_ONCE = 4 << 20


def column_texts(
    raw: io.BufferedReader, path: Path, form: Format, field: str, on_rows: Callable[[], None]
) -> Iterator[str]:
    row = 0
    try:
        for values in (_parquet if form is Format.PARQUET else _arrow)(raw, path, field):
            for value in values.to_pylist():
                text = value.decode() if type(value) is bytes else value or ""
                row += 1
                if len(text) > LONGEST_RECORD:
                    raise InputError(f"{path}, row {row}, {TOO_LONG}")
                yield text
            on_rows()
    except UnicodeError:
        raise InputError(f"{path}, row {row + 1} or one soon after, is not UTF-8") from None
    except (pyarrow.ArrowException, OSError) as error:
        place = f", row {row + 1} or later," if row else ""
        problem = f"is not readable {form.name.title()}: {first_line(error)}"
        raise InputError(f"{path}{place} {problem}") from None


def _parquet(raw: io.BufferedReader, path: Path, field: str) -> Iterator[Any]:
    with contextlib.closing(
        pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    ) as table:
        column = _text_column(table.schema_arrow, path, field)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        widest = max((each.total_byte_size // (each.num_rows or 1) for each in groups), default=0)
        rows = min(_MOST_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // (widest or 1))
        for batch in table.iter_batches(rows, columns=[column], use_threads=False):
            yield batch.column(0)


def _arrow(raw: io.BufferedReader, path: Path, field: str) -> Iterator[Any]:
    """Both of its layouts go by the same ending. `datasets` writes the stream."""
    if raw.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(raw)
    column = _text_column(reader.schema, path, field)
    for batch in batches:
        batch.validate(full=True)  # Nothing else checks the offsets of a damaged file.
        for start in range(0, len(batch), _MOST_ROWS_AT_ONCE):
            yield batch.column(column).slice(start, _MOST_ROWS_AT_ONCE)


def _text_column(schema: Any, path: Path, field: str) -> str:
    try:
        column = schema.field(index_of(field, schema.names, "column"))
    except ValueError as error:
        raise InputError(f"{path} {error}") from None
    kind = str((getattr(column.type, "index_type", None) and column.type.value_type) or column.type)
    if not kind.removeprefix("large_").startswith(("string", "binary", "null")):
        raise InputError(f"{path} has {column.type} in {field!r}, not a text; see --text-field")
    return str(column.name)
