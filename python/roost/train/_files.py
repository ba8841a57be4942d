"""Finds the files that `--data` names, and tells their formats."""

from __future__ import annotations

import enum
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
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], Format.JSON_LINES),
    **dict.fromkeys([".parquet", ".pq"], Format.PARQUET),
}


class DataFile(NamedTuple):
    path: Path
    format: Format


class Source(NamedTuple):
    """What one `--data` names."""

    name: str
    files: list[DataFile]


def find_sources(names: tuple[str, ...]) -> list[Source]:
    if not names:
        return [Source("Python's standard library", _standard_library())]
    return [Source(name, _files_named(name)) for name in names]


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _PACKINGS else name).suffix


def _files_named(name: str) -> list[DataFile]:
    path = user_path(name)
    if name and path.exists():
        paths = _walk(path, set()) if path.is_dir() else [path]
    elif matches := sorted(map(Path, glob.glob(str(path) if name else "", recursive=True))):  # noqa: PTH207
        found = (each for m in matches for each in (_walk(m, set()) if m.is_dir() else [m]))
        paths = list(dict.fromkeys(found))
    else:
        raise InputError(f"--data {name}: there is no such file or folder")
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
