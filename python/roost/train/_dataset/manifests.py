"""Reads what a dataset declares about its files: `save_to_disk`'s lists, or a Hub README."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from roost._common.errors import InputError, first_line
from roost._common.text_files import read_blocks
from roost.train._dataset.formats import Format, format_of
from roost.train._dataset.splits import HELD_OUT, Split, split_named

Declared = dict[Path, Split | None]
"""The files that are data, with their splits. For None, the file's name decides."""

_LEVELS_ABOVE = 2  # From DATASET/data/en, the README is two folders up.
_TITLES = "README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS|DATASHEET|CHECKSUMS?"
# LICENSE-MIT is documentation, but license-mit.txt and NOTICE_1.txt may be documents.
_DOCUMENTATION = re.compile(
    rf"(?i:{_TITLES}|(md|sha)\d+sums?)(\.\w+)?|({_TITLES})[-_.]\D*|_(common_)?metadata"
)
_METADATA = {"config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_CARD_KEY = re.compile(r"^(configs|dataset_info|pretty_name|(size|task)_categories):", re.MULTILINE)


def is_metadata(path: Path) -> bool:
    """Whether the name is that of a file which describes a dataset, such as README.md."""
    if format_of(path) is Format.TEXT:
        return bool(_DOCUMENTATION.fullmatch(path.name))
    return path.name in _METADATA


def declared_files(paths: Sequence[Path], base: Path, is_whole: bool) -> Declared:
    """Applies the manifests in and around `base` to its files, or to some if not `is_whole`.

    The manifest of a dataset that is there whole says which files are data. If the user has chosen
    a part of it, the manifest says only to which split each file belongs.
    """
    top = base.resolve()
    # For each folder that may have a manifest, this has the files below it by their relative names.
    folders: dict[Path, dict[str, Path]] = defaultdict(dict)
    above = {each: top.relative_to(each).parts for each in top.parents[:_LEVELS_ABOVE]}
    for path in paths:
        parts = path.relative_to(base).parts
        for folder, way in above.items():
            folders[folder]["/".join((*way, *parts))] = path
        for depth in range(len(parts)):
            folders[top.joinpath(*parts[:depth])]["/".join(parts[depth:])] = path
    result: Declared = dict.fromkeys(paths)
    for folder, files in folders.items():  # The outer folders come first.
        is_all = is_whole and folder not in above
        if (declared := _declared_in(folder, files, is_all)) is None:
            continue
        for path in files.values():
            if is_all and path not in declared:
                result.pop(path, None)
            elif path in result:
                result[path] = result[path] or declared.get(path)
    return result


def _declared_in(folder: Path, files: dict[str, Path], is_all: bool) -> Declared | None:
    """Returns None if the folder has no manifest. `is_all` says that `files` are all in it."""
    if (folder / "dataset_info.json").is_file() and (folder / "state.json").is_file():
        # Only the listed files are data, since `Dataset.map` leaves its caches beside them.
        with _reading(folder / "state.json") as text:
            names = [each["filename"] for each in json.loads(text)["_data_files"]]
        if is_all and (missing := [name for name in names if name not in files]):
            raise InputError(f"{folder / missing[0]} is missing; copy or save the dataset again")
        return {files[name]: None for name in names if name in files}
    if (folder / "dataset_dict.json").is_file():
        with _reading(folder / "dataset_dict.json") as text:
            splits = {name: split_named(name) or Split.OTHER for name in json.loads(text)["splits"]}
        parts = ((path, name.partition("/")[0]) for name, path in files.items())
        return {path: splits[part] for path, part in parts if part in splits}
    if not (header := _card_header(folder / "README.md")):
        return None
    files = {name: path for name, path in files.items() if "/" in name or not is_metadata(path)}
    if not re.search("^configs:", header, re.MULTILINE):
        return dict.fromkeys(files.values())
    return _of_configs(folder / "README.md", header, files, is_all)


def _card_header(readme: Path) -> str | None:
    """Returns the YAML at the top of a README, if that is a dataset card."""
    with contextlib.suppress(InputError):  # A README of another kind need not be readable.
        found = _FRONT_MATTER.match("".join(read_blocks(readme)))
        return found[1] if found and _CARD_KEY.search(found[1]) else None
    return None


def _of_configs(readme: Path, header: str, files: dict[str, Path], is_all: bool) -> Declared:
    import yaml

    with _reading(readme):
        configs = {str(each["config_name"]): each for each in yaml.safe_load(header)["configs"]}
        found = {name: _of_config(config, files) for name, config in configs.items()}
    # Often only one config has been downloaded.
    present = [name for name in configs if found[name]]
    if not is_all:
        return {path: split for name in present for path, split in found[name].items()}
    chosen = [name for name in present if name == "default" or configs[name].get("default")]
    if len(chosen := chosen or present) == 1:
        return found[chosen[0]]
    if not chosen:
        raise InputError(f"none of the files that {readme} lists under configs is there")
    raise InputError(
        f"{readme} has several configs ({', '.join(chosen[:8])}) and no default; give --data the "
        f"folder or a pattern of one config's files, such as that of {next(iter(found[chosen[0]]))}"
    )


def _of_config(config: dict[str, Any], files: dict[str, Path]) -> Declared:
    from fsspec.utils import glob_translate  # `datasets` reads the patterns by this too.

    listed = config.get("data_files") or "**"
    if isinstance(listed, dict):
        listed = [{"split": name, "path": path} for name, path in listed.items()]
    declared: Declared = {}
    for entry in _as_list(listed):
        split, patterns = None, entry
        if isinstance(entry, dict):
            split, patterns = split_named(str(entry["split"])) or Split.OTHER, entry["path"]
        for pattern in _as_list(patterns):
            whole = posixpath.normpath(posixpath.join(config.get("data_dir") or "", pattern))
            for name in filter(re.compile(glob_translate(whole)).match, files):
                if declared.get(files[name]) not in HELD_OUT:
                    declared[files[name]] = split
    return declared


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[str]:
    text = "".join(read_blocks(path))
    try:
        yield text
    except Exception as error:  # The file may hold anything.
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"cannot tell the dataset's files from {path}: {problem}") from None
