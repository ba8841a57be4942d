"""Finds the files that `--data` names, with their formats and splits."""

from __future__ import annotations

import functools
import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from roost._common.options import InputError, user_path
from roost._common.text_files import read_blocks
from roost._run.run_folder import is_run_folder
from roost.train._formats import Format, format_of, is_code, plain_name
from roost.train._layouts import declared_files, describes_data
from roost.train._splits import HELD_OUT, Split, split_named, splits_by_name

# What differs most between installations, or is not the library itself.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "__pycache__"}
# An array of objects, an object on each line, or the text field anywhere.
_LIKE_RECORDS = re.compile(r'\A\s*(\[\s*\{|\{.*\}\s*\n\s*\{)|"text"\s*:', re.IGNORECASE)


class DataFile(NamedTuple):
    path: Path
    format: Format
    split: Split | None = None
    is_known: bool = False
    """Whether to take the format on trust."""
    is_given: bool = False
    """Whether --data names this very file."""


class Source(NamedTuple):
    """What one `--data` names."""

    name: str
    files: list[DataFile]


class Data(NamedTuple):
    train: list[Source]
    validation: list[Source]
    left_out: list[Source]
    skipped: list[Source]
    """What a folder has beside its data."""


def find_data(names: tuple[str, ...], field: str = "text") -> Data:
    if not names:
        return Data([Source("Python's standard library", _standard_library())], [], [], [])
    sources, skipped = [], []
    for name in names:
        base, paths = _paths_named(name)
        files = _files_among(paths, base, name, field)
        sources.append(Source(name, files))
        rest = sorted({*paths} - {file.path for file in files})
        skipped.append(Source(name, [DataFile(path, format_of(path)) for path in rest]))
    are_records = any(file.format is not Format.TEXT for each in sources for file in each.files)
    if field != "text" and not are_records:
        raise InputError("--text-field is for records: --data in JSON, CSV, Parquet or Arrow")
    has_training = any(file.split is Split.TRAIN for each in sources for file in each.files)
    given = splits_by_name(
        list(map(user_path, names)), are_records, is_listing=False, has_training=has_training
    )
    sources = [
        Source(name, [file._replace(split=file.split or split) for file in files])
        for (name, files), split in zip(sources, given, strict=True)
    ]
    data = Data(
        _only(sources, (Split.TRAIN, None)),
        _only(sources, (Split.VALIDATION,)),
        _only(sources, (Split.TEST, Split.OTHER)),
        skipped,
    )
    if not data.train:
        raise InputError(
            f"--data {names[0]} has no training split, only files such as "
            f"{sources[0].files[0].path}; to train on them, name each with --data"
        )
    return data


def find_unsplit_data(names: tuple[str, ...]) -> Data:
    """For a run that began before splits were told apart: all files, as text if any is text."""
    sources = []
    for name in names:
        paths = _paths_named(name)[1]
        is_text = any(format_of(path) is Format.TEXT for path in paths)
        files = [DataFile(p, Format.TEXT if is_text else format_of(p), None, True) for p in paths]
        sources.append(Source(name, files))
    return Data(sources, [], [], []) if names else find_data(())


def _only(sources: list[Source], splits: Collection[Split | None]) -> list[Source]:
    """A source without any file counts as training data, so that it is reported as empty."""
    parts = [(each, [file for file in each.files if file.split in splits]) for each in sources]
    return [
        Source(each.name, files)
        for each, files in parts
        if files or (not each.files and None in splits)
    ]


def _paths_named(name: str) -> tuple[Path | None, list[Path]]:
    """With the folder that they were looked for in, unless it names one file."""
    path = user_path(name)
    if name and path.exists():
        return (path, _walk(path, set())) if path.is_dir() else (None, [path])
    base = next((each for each in path.parents if each.is_dir()), Path())  # It is no pattern.
    if not (name and (paths := _matching(path, base))):
        raise InputError(f"--data {name}: there is no such file or folder")
    return base, paths


def _files_among(paths: list[Path], base: Path | None, name: str, field: str) -> list[DataFile]:
    if base is None:
        return [DataFile(paths[0], format_of(paths[0]), is_given=True)]
    declared = declared_files(paths, base, is_whole=base == user_path(name))
    files = [DataFile(path, format_of(path), split) for path, split in declared.items()]
    if field == "text" and _is_text_with_settings(files):
        files = [f._replace(format=Format.TEXT, is_known=f.format is Format.CSV) for f in files]
    are_records = any(f.format is not Format.TEXT and not describes_data(f.path) for f in files)
    # Among text files, one that lies deeper is a document, whatever its name.
    top = min((len(path.parts) for path in paths), default=0)
    data = [
        file
        for file in files
        if not (describes_data(file.path) and (are_records or _is_on_top(file.path, base, top)))
    ]
    named = splits_by_name([file.path for file in data], are_records, is_listing=True)
    data = [file._replace(split=file.split or n) for file, n in zip(data, named, strict=True)]
    splits = {file.split for file in data}
    if not (are_records or splits - {Split.TRAIN, None} or splits == {Split.TRAIN}):
        return [file._replace(format=Format.TEXT) for file in files]  # Here a README is data too.
    if not splits & {Split.TRAIN, None}:  # Its own splits are all that there is to train on.
        data = [f._replace(split=Split.TRAIN) if f.split is Split.OTHER else f for f in data]
    _check_one_kind(name, data)
    if Split.TRAIN in splits and splits & {*HELD_OUT}:
        _check_all_in_splits(name, [file for file in data if file.split is None])
    return data


def _is_on_top(path: Path, base: Path, top: int) -> bool:
    return len(path.parts) == top and not split_named(str(path.parent.relative_to(base)))


def _is_text_with_settings(files: list[DataFile]) -> bool:
    """As source code is, which has a few small tables, and .json files that are no records."""
    texts = [file.path for file in files if file.format is Format.TEXT]
    tables = [file.path for file in files if file.format is Format.CSV]
    others = [file.path for file in files if file.format not in (Format.TEXT, Format.CSV)]
    return (
        len(others) + len(tables) < len(texts)
        and not all(map(describes_data, texts))
        and (not tables or _size_of(tables) < _size_of(filter(is_code, texts)))
        and not any(split_named(path.name) is Split.TRAIN for path in tables)
        and all(path.suffix.lower() == ".json" for path in others)
        and not any(_LIKE_RECORDS.search(next(read_blocks(path), "")) for path in others)
    )


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _check_one_kind(name: str, files: list[DataFile]) -> None:
    texts = [file.path for file in files if file.format is Format.TEXT]
    records = [file.path for file in files if file.format is not Format.TEXT]
    if texts and records:
        folder = Path(os.path.commonpath([*texts, *records]), "**")
        choices = (
            f"--data '{folder}/*{ending}' for the {kind}"
            for kind, paths in (("records", records), ("text", texts))
            for ending, _ in Counter(map(_ending_of, paths)).most_common(1)
            if ending
        )
        raise InputError(
            f"--data {name} has both records ({records[0]}) and text ({texts[0]}); choose with a "
            f"pattern in quotes, such as {' or '.join(choices)}, and repeat --data for both"
        )


def _ending_of(path: Path) -> str:
    return path.name[path.name.lower().rindex(plain_name(path).suffix) :]


def _check_all_in_splits(name: str, strays: list[DataFile]) -> None:
    """Such a file may as well be more training data as the whole from which the splits were cut."""
    if strays:
        raise InputError(
            f"--data {name} has splits, and {strays[0].path} is in none of them; move it away, or "
            "repeat --data for the files to train on and for those of the validation split"
        )


def _matching(pattern: Path, base: Path) -> list[Path]:
    """The files are those that their folders would give."""
    names = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    is_in_run = functools.cache(
        lambda each: each != base and (is_run_folder(each) or is_in_run(each.parent))
    )
    found: dict[Path, Path] = {}
    for match in sorted(base / name for name in names):
        for path in _walk(match, set()) if match.is_dir() else [match]:
            if not is_in_run(path.parent):
                found.setdefault(path.parent.resolve() / path.name, path)
    return list(found.values())


def _standard_library() -> list[DataFile]:
    paths = _walk(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
    # Each build of Python generates its own _sysconfigdata.
    return [
        DataFile(path, Format.TEXT)
        for path in paths
        if path.suffix == ".py" and not path.name.startswith("_sysconfig")
    ]


def _walk(folder: Path, skipped: set[str]) -> list[Path]:
    """In a fixed order, without hidden files, Spark's mark and run folders. Links count once."""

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
        files += [
            Path(parent, name) for name in sorted(names) if name[0] != "." and name != "_SUCCESS"
        ]
    return files
