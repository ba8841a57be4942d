"""Finds the files that `--data` names, with their formats and splits."""

from __future__ import annotations

import functools
import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._common.text_files import read_blocks
from roost._run.run_folder import is_run_folder
from roost.train._dataset.formats import Format, format_of, is_code, plain_name
from roost.train._dataset.manifests import declared_files, is_metadata
from roost.train._dataset.splits import HELD_OUT, Split, split_named, splits_by_name

# These differ most between installations of Python, or are not part of the library itself.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "__pycache__"}
# This matches an array of objects, an object on each line, or the text field anywhere.
_LIKE_RECORDS = re.compile(r'\A\s*(\[\s*\{|\{.*\}\s*\n\s*\{)|"text"\s*:', re.IGNORECASE)
_MAX_PATHS_SHOWN = 3


class DataFile(NamedTuple):
    path: Path
    format: Format
    source: str
    """The value of `--data` under which it was found."""
    split: Split | None = None
    is_format_certain: bool = False
    """If it is not, a text file that turns out to hold records is refused."""
    is_named: bool = False
    """Whether `--data` names this very file, and not a folder or a pattern."""

    @property
    def files(self) -> list[DataFile]:
        return [self]


class Dataset(NamedTuple):
    train: Sequence[DataFile]
    validation: Sequence[DataFile] = ()
    left_out: Sequence[DataFile] = ()
    """The test split, and any further ones."""
    skipped: Sequence[Path] = ()
    """What a folder has beside its data, such as a README."""


def find_data(names: Sequence[str], field: str = "text") -> Dataset:
    """Finds the files for these values of `--data`, or without any, Python's standard library."""
    if not names:
        return Dataset(_standard_library())
    found, skipped = [], []
    for name in names:
        folder, paths = expand(name)
        if folder is None:
            files = [DataFile(paths[0], format_of(paths[0]), name, is_named=True)]
        elif not (files := _data_among(paths, folder, name, field)):
            raise InputError(f"--data {name} is empty; give files with text in them")
        found.append(files)
        skipped += sorted({*paths} - {file.path for file in files})
    are_records = any(file.format is not Format.TEXT for each in found for file in each)
    if field != "text" and not are_records:
        raise InputError("--text-field is for records: --data in JSON, CSV, Parquet or Arrow")
    # The names themselves may tell the splits too, as in --data train/ --data valid/.
    has_training = any(file.split is Split.TRAIN for each in found for file in each)
    splits = splits_by_name(
        list(map(user_path, names)), are_records, is_listing=False, has_training=has_training
    )
    files = [
        file._replace(split=file.split or split)
        for each, split in zip(found, splits, strict=True)
        for file in each
    ]
    if not (train := [file for file in files if file.split in (Split.TRAIN, None)]):
        raise InputError(
            f"--data {names[0]} has no training split, only files such as {files[0].path}; to "
            "train on them, name each with --data"
        )
    validation = [file for file in files if file.split is Split.VALIDATION]
    left_out = [file for file in files if file.split in (Split.TEST, Split.OTHER)]
    return Dataset(train, validation, left_out, skipped)


def describe_splits(dataset: Dataset) -> Iterator[str]:
    """Yields a line for each kind of file that is not trained on."""
    for what, paths in (
        ("The validation split is held out", [file.path for file in dataset.validation]),
        ("Test and other splits are left out", [file.path for file in dataset.left_out]),
        ("Files that are not the dataset's data are skipped", dataset.skipped),
    ):
        if paths:
            shown, rest = paths[:_MAX_PATHS_SHOWN], len(paths) - _MAX_PATHS_SHOWN
            yield f"{what}: {', '.join(map(str, shown))}" + f" and {rest:,} more" * (rest > 0)


def expand(name: str) -> tuple[Path | None, list[Path]]:
    """Returns the folder that was searched, which is None for a file's name, and the files."""
    path = user_path(name)
    if name and path.exists():
        return (path, _walk(path)) if path.is_dir() else (None, [path])
    # The part of the path that exists is no pattern, even if it has brackets in it.
    folder = next((each for each in path.parents if each.is_dir()), Path())
    if not (name and (paths := _glob(str(path.relative_to(folder)), folder))):
        raise InputError(f"--data {name}: there is no such file or folder")
    return folder, paths


def _data_among(paths: list[Path], folder: Path, name: str, field: str) -> list[DataFile]:
    """Picks the data out of the files that a folder or a pattern gave, and tells their splits."""
    declared = declared_files(paths, folder, is_whole=folder == user_path(name))
    files = [DataFile(path, format_of(path), name, split) for path, split in declared.items()]
    if field == "text" and _is_source_tree(files):
        files = [
            file._replace(format=Format.TEXT, is_format_certain=file.format is Format.CSV)
            for file in files
        ]
    are_records = any(f.format is not Format.TEXT and not is_metadata(f.path) for f in files)
    top = min((len(path.parts) for path in paths), default=0)

    def is_data(path: Path) -> bool:
        """Among text files, one in a subfolder or in a split is a document, whatever its name."""
        if not is_metadata(path):
            return True
        return not are_records and (
            len(path.parts) > top or split_named(str(path.parent.relative_to(folder))) is not None
        )

    data = [file for file in files if is_data(file.path)]
    named = splits_by_name([file.path for file in data], are_records, is_listing=True)
    data = [file._replace(split=file.split or n) for file, n in zip(data, named, strict=True)]
    splits = {file.split for file in data}
    if not (are_records or splits - {Split.TRAIN, None} or splits == {Split.TRAIN}):
        # This is a plain folder of texts and no dataset, so its README is data too.
        return [file._replace(format=Format.TEXT) for file in files]
    if not splits & {Split.TRAIN, None}:  # Splits of other names are all that there is to train on.
        data = [f._replace(split=Split.TRAIN) if f.split is Split.OTHER else f for f in data]
    _refuse_records_among_text(name, data)
    # A file beside the splits may be more training data, or the whole from which they were cut.
    unassigned = [file.path for file in data if file.split is None]
    if unassigned and Split.TRAIN in splits and splits & {*HELD_OUT}:
        raise InputError(
            f"--data {name} has splits, and {unassigned[0]} is in none of them; move it away, or "
            "repeat --data for the files to train on and for those of the validation split"
        )
    return data


def _is_source_tree(files: list[DataFile]) -> bool:
    """Whether these are texts, with only a few small tables and .json files without records."""
    texts = [file.path for file in files if file.format is Format.TEXT]
    tables = [file.path for file in files if file.format is Format.CSV]
    others = [file.path for file in files if file.format not in (Format.TEXT, Format.CSV)]
    return (
        len(others) + len(tables) < len(texts)
        and not all(map(is_metadata, texts))
        and (not tables or _size_of(tables) < _size_of(filter(is_code, texts)))
        and not any(split_named(path.name) is Split.TRAIN for path in tables)
        and all(path.suffix.lower() == ".json" for path in others)
        and not any(_LIKE_RECORDS.search(next(read_blocks(path), "")) for path in others)
    )


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _refuse_records_among_text(name: str, files: list[DataFile]) -> None:
    texts = [file.path for file in files if file.format is Format.TEXT]
    records = [file.path for file in files if file.format is not Format.TEXT]
    if texts and records:
        folder = Path(os.path.commonpath([*texts, *records]), "**")
        choices = (
            f"--data '{folder}/*{suffixes}' for the {kind}"
            for kind, paths in (("records", records), ("text", texts))
            for suffixes, _ in Counter(map(_suffixes_of, paths)).most_common(1)
            if suffixes
        )
        raise InputError(
            f"--data {name} has both records ({records[0]}) and text ({texts[0]}); choose with a "
            f"pattern in quotes, such as {' or '.join(choices)}, and repeat --data for both"
        )


def _suffixes_of(path: Path) -> str:
    """Returns the suffixes of the format and the compression as they are spelled, as .JSONL.gz."""
    return path.name[path.name.lower().rindex(plain_name(path).suffix) :]


def _standard_library() -> list[DataFile]:
    # Each build of Python generates its own _sysconfigdata.
    return [
        DataFile(path, Format.TEXT, "Python's standard library")
        for path in _walk(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
        if path.suffix == ".py" and not path.name.startswith("_sysconfig")
    ]


def _glob(pattern: str, folder: Path) -> list[Path]:
    """Lists the files that match. As `_walk` does, it skips run folders and repeated links."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    is_in_run = functools.cache(
        lambda each: each != folder and (is_run_folder(each) or is_in_run(each.parent))
    )
    found: dict[Path, Path] = {}
    for match in sorted(folder / name for name in names):
        for path in _walk(match) if match.is_dir() else [match]:
            if not is_in_run(path.parent):
                found.setdefault(path.parent.resolve() / path.name, path)
    return list(found.values())


def _walk(folder: Path, skipped: Collection[str] = ()) -> list[Path]:
    """Lists files in a fixed order, without hidden ones, Spark's _SUCCESS and run folders.

    A folder that several links lead to is listed once.
    """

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
