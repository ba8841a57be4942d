"""Finds the files that `--data` names, with their formats and splits."""

from __future__ import annotations

import functools
import glob
import os
import re
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from roost._launch.options import InputError, user_path
from roost._launch.run_folder import is_run_folder
from roost._launch.text_files import read_blocks
from roost.train._formats import Format, format_of, plain_name
from roost.train._layouts import declared_files, describes_data
from roost.train._splits import HELD_OUT, Split, splits_by_name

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


class Source(NamedTuple):
    """What one `--data` names."""

    name: str
    files: list[DataFile]


class Data(NamedTuple):
    train: list[Source]
    validation: list[Source]
    left_out: list[Source]


def find_data(names: tuple[str, ...], field: str = "text") -> Data:
    if not names:
        return Data([Source("Python's standard library", _standard_library())], [], [])
    sources = [Source(name, _files_named(name, field)) for name in names]
    are_records = any(file.format is not Format.TEXT for each in sources for file in each.files)
    if field != "text" and not are_records:
        raise InputError("--text-field is for records: --data in JSON, CSV, Parquet or Arrow")
    given = splits_by_name([user_path(name) for name in names], are_records, is_listing=False)
    sources = [
        Source(name, [file._replace(split=file.split or split) for file in files])
        for (name, files), split in zip(sources, given, strict=True)
    ]
    data = Data(
        _only(sources, (Split.TRAIN, None)),
        _only(sources, (Split.VALIDATION,)),
        _only(sources, (Split.TEST, Split.OTHER)),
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
    return Data(sources, [], []) if names else find_data(())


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


def _files_named(name: str, field: str) -> list[DataFile]:
    base, paths = _paths_named(name)
    if base is None:
        return [DataFile(paths[0], format_of(paths[0]))]
    declared = declared_files(paths, base, is_whole=base == user_path(name))
    files = [DataFile(path, format_of(path), split) for path, split in declared.items()]
    if field == "text" and _is_text_with_settings(files):
        files = [file._replace(format=Format.TEXT) for file in files]
    data = [file for file in files if not describes_data(file.path)]
    are_records = any(file.format is not Format.TEXT for file in data)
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


def _is_text_with_settings(files: list[DataFile]) -> bool:
    """As source code is, which has a few .json files that are no records."""
    texts = [file.path for file in files if file.format is Format.TEXT]
    others = [file.path for file in files if file.format is not Format.TEXT]
    return (
        len(others) < len(texts)
        and not all(map(describes_data, texts))
        and all(path.suffix.lower() == ".json" for path in others)
        and not any(_LIKE_RECORDS.search(next(read_blocks(path), "")) for path in others)
    )


def _check_one_kind(name: str, files: list[DataFile]) -> None:
    texts = [file.path for file in files if file.format is Format.TEXT]
    records = [file.path for file in files if file.format is not Format.TEXT]
    if texts and records:
        odd = records[0]
        ending = odd.name[odd.name.lower().rindex(plain_name(odd).suffix) :]
        pattern = Path(os.path.commonpath([*texts, *records]), "**", f"*{ending}")
        raise InputError(
            f"--data {name} has both records ({odd}) and text ({texts[0]}); choose with a pattern "
            f"in quotes, such as --data '{pattern}', and repeat --data for both"
        )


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
