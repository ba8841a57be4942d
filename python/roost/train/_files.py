"""Finds the files that `--data` names, and tells their formats."""

from __future__ import annotations

import enum
import functools
import glob
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

from roost._launch.options import InputError, user_path
from roost._launch.run_folder import is_run_folder

# What differs most between installations, or is not the library itself.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "__pycache__"}
_PACKINGS = (".gz", ".gzip", ".zst", ".zstd")


class Format(enum.Enum):
    TEXT = "text"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"


_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl", ".json"], Format.JSON_LINES),
    **dict.fromkeys([".parquet", ".pq"], Format.PARQUET),
}


class DataFile(NamedTuple):
    path: Path
    format: Format


class Source(NamedTuple):
    """What one `--data` names."""

    name: str
    files: list[DataFile]


def find_sources(names: tuple[str, ...], field: str = "text") -> list[Source]:
    sources = [Source(name, _files_named(name)) for name in names]
    files = [file for source in sources for file in source.files]
    if field != "text" and all(file.format is Format.TEXT for file in files):
        raise InputError("--text-field is for --data whose names end in .jsonl or .parquet")
    return sources or [Source("Python's standard library", _standard_library())]


def _matching(pattern: Path) -> list[Path]:
    """What exists of its start is no pattern. The files are those that their folders would give."""
    base = next((each for each in pattern.parents if each.is_dir()), Path())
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


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _PACKINGS else name).suffix


def _files_named(name: str) -> list[DataFile]:
    path = user_path(name)
    if name and path.exists():
        paths = _walk(path, set()) if path.is_dir() else [path]
    elif not (name and (paths := _matching(path))):
        raise InputError(f"--data {name}: there is no such file or folder")
    tables = [each for each in paths if _suffix(each) in (".csv", ".tsv")]
    if tables and 2 * len(tables) >= len(paths):
        raise InputError(f"{tables[0]} is a table; convert it to JSON Lines or Parquet")
    files = [DataFile(each, _FORMATS.get(_suffix(each), Format.TEXT)) for each in paths]
    texts = [each.path for each in files if each.format is Format.TEXT]
    records = [each.path for each in files if each.format is not Format.TEXT]
    if not (texts and records):
        return files
    # Among source code, a .json file is text. Beside records, a README is probably not data.
    others = [each for each in records if each.suffix.lower() != ".json"]
    if not others and len(records) < len(texts):
        return [DataFile(each, Format.TEXT) for each in paths]
    odd = (others or records)[0]
    ending = odd.name[odd.name.lower().rindex(_suffix(odd)) :]
    pattern = Path(os.path.commonpath(paths), "**", f"*{ending}")
    raise InputError(
        f"--data {name} has both records ({odd}) and text ({texts[0]}); choose with a pattern in "
        f"quotes, such as --data '{pattern}', and repeat --data for both"
    )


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
