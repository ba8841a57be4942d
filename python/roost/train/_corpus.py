"""Finds the text files and tokenises them, once, in the controller."""

from __future__ import annotations

import hashlib
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from roost._launch.options import InputError, user_path
from roost._launch.run_folder import is_run_folder
from roost._launch.text_files import read_blocks
from roost.train._tokenizers import Tokenizer

# What differs most between installations, or is not the library itself.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "__pycache__"}


@dataclass(frozen=True)
class Corpus:
    tokens: int
    dtype: str
    sha256: str
    empty_files: list[Path]
    """Found in a folder, and left out."""


def write_tokens(names: Sequence[str], tokenizer: Tokenizer, output: IO[bytes]) -> Corpus:
    """Each file is one document, and is followed by the tokenizer's end-of-text token."""
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    digest = hashlib.sha256()

    def write(tokens: ArrayLike) -> None:
        data = np.asarray(tokens, dtype).tobytes()
        digest.update(data)
        output.write(data)

    def write_document(file: Path) -> bool:
        start = output.tell()
        for block in _document(file):
            write(tokenizer.encode(block))
        if output.tell() > start and tokenizer.eos is not None:
            write([tokenizer.eos])
        return output.tell() > start

    written: dict[Path, bool] = {}
    for name in names:
        files = _files_named(name)
        written |= {file: write_document(file) for file in files}
        if not any(written[file] for file in files):
            raise InputError(f"--data {name} is empty; give a file or a folder with text in it")
    if not names:
        written = {file: True for file in _standard_library() if write_document(file)}
    empty = [file for file, has_text in written.items() if not has_text]
    tokens = output.tell() // dtype.itemsize
    return Corpus(tokens, dtype.str, digest.hexdigest(), empty)


def _document(file: Path) -> Iterator[str]:
    """The file's text without blank lines at its ends, and with one final newline."""
    pending, begun = "", False
    for block in read_blocks(file):
        text = pending + block if begun else (pending + block).lstrip("\n")
        body = text.rstrip()
        pending = text[len(body) :]
        if body:
            begun = True
            yield body
    if begun:
        yield "\n"


def _files_named(name: str) -> list[Path]:
    path = user_path(name)
    if not name or not path.exists():
        raise InputError(f"--data {name}: there is no such file or folder")
    return _walk(path, set()) if path.is_dir() else [path]


def _standard_library() -> list[Path]:
    files = _walk(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
    # Each build of Python generates its own _sysconfigdata.
    return [
        file for file in files if file.suffix == ".py" and not file.name.startswith("_sysconfig")
    ]


def _walk(folder: Path, skipped: set[str]) -> list[Path]:
    """In a fixed order, without hidden files and run folders. Links are followed, once each."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    files: list[Path] = []
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen or is_run_folder(real):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name not in skipped and name[0] != ".")
        files += [Path(parent, name) for name in sorted(names) if name[0] != "."]
    return files
