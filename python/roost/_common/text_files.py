"""Reads text files as editors really save them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path

import webencodings

from roost._common.options import InputError

_BLOCK_CHARACTERS = 1 << 20


def read_blocks(path: Path) -> Iterator[str]:
    with open_regular(path) as file:
        try:
            yield from decode_blocks(file, path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def open_regular(path: Path) -> io.BufferedReader:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file")
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode_blocks(stream: io.BufferedReader, path: Path) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, in bounded blocks, with "\\n" for line ends.

    A block ends at a line's end if one is near.
    """
    line, marked = 1, webencodings.decode(stream.peek(3)[:3], "utf-8")[1].name
    encoding = "utf-8-sig" if marked == "utf-8" else "utf-16"  # These two drop the mark.
    try:
        # Undecodable bytes come through as lone surrogates, so that their line can be named.
        with io.TextIOWrapper(stream, encoding, "surrogateescape") as file:
            while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                _check(block, path, line)
                line += block.count("\n")
                yield block
    except UnicodeError:
        raise InputError(
            f"{path}, line {line} or later, is not text in {encoding}; save it as UTF-8"
        ) from None


def _check(block: str, path: Path, first_line: int) -> None:
    if (position := block.find("\0")) >= 0:
        problem = "has a NUL byte, so it is not text in UTF-8; unpack, convert or remove it"
    else:
        try:
            block.encode()
            return
        except UnicodeEncodeError as error:
            position, problem = error.start, "is not UTF-8; save it as that"
    line = first_line + block.count("\n", 0, position)
    raise InputError(f"{path}, line {line}, {problem}")
