"""Reads the documents of a data file, in bounded memory."""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from roost._common.options import InputError, require
from roost._common.text_files import decode_blocks, open_regular
from roost.train._csv import csv_texts, is_header
from roost.train._files import DataFile
from roost.train._formats import PACKINGS, Format, format_of
from roost.train._json import json_texts
from roost.train._sources import first_line

Document = Iterable[str]
"""Its text in blocks, or one string. It must be read before the next."""


def documents_of(
    file: DataFile, field: str, on_progress: Callable[[float], None]
) -> Iterator[Document]:
    """`on_progress` gets the fraction of the file that has been read."""
    path = file.path
    with open_regular(path) as raw:
        size = max(path.stat().st_size, 1)

        def tell() -> None:
            on_progress(raw.tell() / size)

        if file.format in (Format.PARQUET, Format.ARROW):
            require("pyarrow")
            from roost.train._arrow import column_texts

            yield from column_texts(raw, path, file.format, field, tell)
            return
        blocks = _blocks(raw, path, tell)
        if file.format is Format.TEXT:
            yield _trimmed(blocks if file.is_known else _unless_records(blocks, path, field))
        elif file.format is Format.CSV:
            yield from csv_texts(blocks, path, field)
        else:
            yield from json_texts(blocks, path, field, may_be_bare=file.is_given)


def _blocks(raw: io.BufferedReader, path: Path, on_block: Callable[[], None]) -> Iterator[str]:
    packing = PACKINGS.get(path.suffix.lower())
    try:
        stream = io.BufferedReader(_unpacked(raw, path, packing)) if packing else raw
        for block in decode_blocks(stream, path):
            on_block()
            yield block
    except InputError:
        raise
    except Exception as error:  # Each packing has errors of its own.
        problem = f"is damaged, cut short or not {packing}" if packing else "cannot be read"
        remedy = "; copy it again, or name it for how it is packed" * bool(packing)
        raise InputError(f"{path} {problem}: {first_line(error)}{remedy}") from None


def _unpacked(raw: io.BufferedReader, path: Path, packing: str) -> Any:
    if packing in ("zstd", "lz4"):  # For these, fsspec would need a package each.
        require("pyarrow")
        import pyarrow

        return pyarrow.CompressedInputStream(raw, packing)
    if packing == "zip":  # Of several files, fsspec would take the first.
        archive = zipfile.ZipFile(raw)
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1 or format_of(PurePath(names[0])) is not format_of(path):
            raise InputError(f"{path} is an archive; unpack it, and give --data its folder")
        return archive.open(names[0])
    from fsspec.compression import compr

    return compr[packing](raw, mode="rb")


def _unless_records(blocks: Iterator[str], path: Path, field: str) -> Iterator[str]:
    first, ending = next(blocks, ""), None
    start = first.lstrip()
    if start.startswith("version https://git-lfs."):
        raise InputError(f"{path} only points to its contents; run `git lfs pull` in its folder")
    if is_header(start.partition("\n")[0], field):
        ending = ".csv"
    elif start.removeprefix("[").lstrip().startswith("{"):
        with contextlib.suppress(InputError):
            texts = json_texts(iter([start]), path, field, may_be_bare=False)
            ending = ".jsonl" if next(texts, "") else None
    if ending:
        raise InputError(f"{path} has records, not plain text; end its name in {ending}")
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
