"""Reads text files as editors save them: in UTF-8 or UTF-16, and with any kind of line ending."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import webencodings

from roost._common.errors import InputError

# `roost train` normalises Unicode block by block, so another size could change a run's tokens.
_BLOCK_CHARACTERS = 1 << 20
_CHUNK_BYTES = 1 << 18


def read_blocks(path: Path) -> Iterator[str]:
    """Yields the text of a file as `decode_blocks` does. Every failure is an InputError."""
    with open_regular(path) as file:
        try:
            yield from decode_blocks(file, path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def open_regular(path: Path) -> io.BufferedReader:
    """Refuses a pipe or a device, since reading one might never end."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file")
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode_blocks(stream: IO[bytes], path: Path) -> Iterator[str]:
    """Yields the text in blocks of bounded size, with "\\n" for every line ending.

    The stream must hold UTF-8, or UTF-16 with a byte-order mark. `path` is for error messages.
    """
    chunks, line = iter(lambda: stream.read(_CHUNK_BYTES), b""), 1
    try:
        # Bytes that are not UTF-8 come through as lone surrogates, so that their line can be named.
        texts, _ = webencodings.iter_decode(chunks, "utf-8", "surrogateescape")
        for block in _in_blocks(texts):
            _check_is_text(block, path, line)
            line += block.count("\n")
            yield block
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}, line {line} or later, is not text in {error.encoding}; save it as UTF-8"
        ) from None


def _in_blocks(texts: Iterable[str]) -> Iterator[str]:
    """A block ends with the first line that passes the block size, or at twice that size."""
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    least, most = _BLOCK_CHARACTERS, 2 * _BLOCK_CHARACTERS
    for text in itertools.chain(texts, [""]):
        rest += newlines.decode(text, final=not text)
        while (end := rest.find("\n", least, most) + 1) or len(rest) >= most:
            block, rest = rest[: end or most], rest[end or most :]
            yield block
    if rest:
        yield rest


def _check_is_text(block: str, path: Path, first_line: int) -> None:
    if (position := block.find("\0")) >= 0:
        problem = "has a NUL byte, so it is not text in UTF-8; unpack, convert or remove it"
    elif (position := find_surrogate(block)) >= 0:
        problem = "is not UTF-8; save it as that"
    else:
        return
    line = first_line + block.count("\n", 0, position)
    raise InputError(f"{path}, line {line}, {problem}")


def find_surrogate(text: str) -> int:
    """Returns the index of the first lone surrogate, which UTF-8 cannot encode, or else -1."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
