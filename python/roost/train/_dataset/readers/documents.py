"""Opens and decompresses a data file, and hands it to the reader for its format."""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from roost._common.errors import InputError, first_line, require
from roost._common.text_files import decode_blocks, open_regular
from roost.train._dataset.files import DataFile
from roost.train._dataset.formats import COMPRESSIONS, Format, format_of
from roost.train._dataset.readers.csv import is_header, read_csv
from roost.train._dataset.readers.json import read_json

Document = str | Iterator[str]
"""A record's text, or the blocks of a text file, which must be read before the next document."""


def read_documents(
    file: DataFile, field: str, on_read: Callable[[int], None]
) -> Iterator[Document]:
    """Yields the file's documents. `on_read` is called with each further number of bytes read."""
    path, position = file.path, 0
    with open_regular(path) as raw:

        def reporting(parts: Iterable[Any]) -> Iterator[Any]:
            nonlocal position
            for part in parts:
                before, position = position, raw.tell()
                on_read(position - before)
                yield part

        if file.format in (Format.PARQUET, Format.ARROW):
            require("pyarrow")
            from roost.train._dataset.readers.arrow import read_column

            for texts in reporting(read_column(raw, path, file.format, field)):
                yield from texts
            return
        blocks = reporting(_blocks(raw, path))
        if file.format is Format.CSV:
            yield from read_csv(blocks, path, field)
        elif file.format is Format.JSON_LINES:
            yield from read_json(blocks, path, field, allow_strings=file.is_named)
        else:
            yield _trimmed(blocks if file.is_format_certain else _plain_text(blocks, path, field))


def _blocks(raw: io.BufferedReader, path: Path) -> Iterator[str]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        yield from decode_blocks(_decompressed(raw, path, compression), path)
    except InputError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if compression is None:
            raise InputError(f"{path} cannot be read: {first_line(error)}") from None
        raise InputError(
            f"{path} is damaged, cut short or not {compression}: {first_line(error)}; copy it "
            "again, or name it for how it is packed"
        ) from None


def _decompressed(raw: io.BufferedReader, path: Path, compression: str | None) -> Any:
    if compression in ("zstd", "lz4"):  # For these, fsspec would need a further package each.
        require("pyarrow")
        import pyarrow

        return pyarrow.CompressedInputStream(raw, compression)
    if compression == "zip":  # Of several files, fsspec would silently take the first.
        archive = zipfile.ZipFile(raw)
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1 or format_of(PurePath(names[0])) is not format_of(path):
            raise InputError(f"{path} is an archive; unpack it, and give --data its folder")
        return archive.open(names[0])
    if compression is None:
        return raw
    from fsspec.compression import compr

    return compr[compression](raw, mode="rb")


def _plain_text(blocks: Iterator[str], path: Path, field: str) -> Iterator[str]:
    """Passes the blocks on, unless the first shows records or a pointer of Git LFS."""
    first, suffix = next(blocks, ""), None
    start = first.lstrip()
    if start.startswith("version https://git-lfs."):
        raise InputError(f"{path} only points to its contents; run `git lfs pull` in its folder")
    if is_header(start.partition("\n")[0], field):
        suffix = ".csv"
    elif start.removeprefix("[").lstrip().startswith("{"):
        with contextlib.suppress(InputError):
            texts = read_json(iter([start]), path, field, allow_strings=False)
            suffix = ".jsonl" if next(texts, "") else None
    if suffix:
        raise InputError(f"{path} has records, not plain text; end its name in {suffix}")
    yield first
    yield from blocks


def _trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """Drops the blank lines at both ends of a text, and ends it with one newline."""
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
