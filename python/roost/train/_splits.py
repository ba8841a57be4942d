"""Tells the training, validation and test splits of a dataset by their names."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roost.train._formats import is_code, plain_name


class Split(enum.Enum):
    TRAIN = enum.auto()
    VALIDATION = enum.auto()
    TEST = enum.auto()
    OTHER = enum.auto()
    """One that a dataset declares under any other name."""


HELD_OUT = (Split.VALIDATION, Split.TEST)
# Those of the Hugging Face Hub, and two more.
_WORDS = {
    **dict.fromkeys(["train", "training"], Split.TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], Split.VALIDATION),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout", "heldout"], Split.TEST),
}
_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(_WORDS)})(?:[-_ ]?(?:set|data|split))?(?![^\W\d_])")
_NUMBERING = re.compile(r"\d+-of-\d+.*|[\W\d_]")
# Source code has such words in its names too: train.py, requirements-dev.txt.
_PROSE = {".txt", ".text", ".raw", ".tokens", *(f".{word}" for word in _WORDS)}


class _Name(NamedTuple):
    """One part of a path."""

    split: Split | None
    stem: tuple[str, ...]
    """The path up to here, without the split's word and the numbers: the same for all splits."""
    is_last: bool

    @property
    def is_bare(self) -> bool:
        return not self.stem[-1]


def split_named(name: str) -> Split | None:
    words = _WORD.findall(name.lower())
    return _WORDS[words[-1]] if words else None


def splits_by_name(
    paths: Sequence[Path], are_records: bool, is_listing: bool, has_training: bool = False
) -> list[Split | None]:
    """`is_listing` is for the files in a folder, as opposed to paths that the user gave one by one.

    `has_training` tells of a training split inside one of them.

    Once a name says "train", and among a folder's records, any word for a held-out split counts.
    Elsewhere it may be chance, as in "blood test.txt", so it must be the whole name, or all that
    sets the name apart from another.
    """
    if not paths:
        return []
    paths = [path.absolute() for path in paths]
    shared = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    names = [_deciding_name(path, shared) for path in paths]
    are_all_named = all(name.split for name in names)
    suffixes = [plain_name(path).suffix for path in paths]
    named = [n for n, path in zip(names, paths, strict=True) if n.split and not is_code(path)]
    are_most_named = 2 * len(named) >= len(paths)
    depths = {len(name.stem) for name in named if name.split is Split.TRAIN}
    is_prose = 2 * sum(each in _PROSE or not each for each in suffixes) >= len(paths)
    is_clear = are_records or is_prose or are_all_named or not is_listing
    if not (is_clear or (depths and (are_most_named or not any(map(is_code, paths))))):
        return [None] * len(paths)  # It is source code.
    held = {name.stem for name in names if name.split in HELD_OUT}
    trained = {n.stem for n in names if n.split is Split.TRAIN or not (n.split or n.is_bare)}

    def counts(name: _Name, suffix: str) -> bool:
        if name.split in HELD_OUT and (depths or has_training):
            # Paths that were given may lead through anybody's folders, such as /home/dev.
            if is_listing or name.is_last or len(name.stem) in depths:
                return True
        elif depths and held and are_most_named:
            return True
        is_data = are_records or suffix in _PROSE
        if name.stem in (held if name.split is Split.TRAIN else trained):
            return is_data or are_all_named or not suffix
        if are_records and is_listing:
            return name.is_bare or name.split in HELD_OUT
        return is_data and name.is_bare and name.is_last

    splits = [n.split if counts(n, each) else None for n, each in zip(names, suffixes, strict=True)]
    # With nothing else to train on, test.txt is somebody's trial.
    is_dataset = are_records and is_listing and (len(set(splits)) > 1 or names[0].is_bare)
    return (
        splits if is_dataset or has_training or set(splits) - {*HELD_OUT} else [None] * len(paths)
    )


def _deciding_name(path: Path, shared: int) -> _Name:
    """A folder that is named for a split alone, else the file, else any folder. Held out wins."""
    file = plain_name(path)
    parts = [*path.parts[shared:-1], file.name if split_named(file.suffix) else file.stem]
    names = [
        _Name(
            split_named(part),
            (*parts[:depth], _NUMBERING.sub("", _WORD.sub("", part.lower()))),
            depth == len(parts) - 1,
        )
        for depth, part in enumerate(parts)
    ]
    others = sorted([names[-1], *names], key=lambda name: name.split not in HELD_OUT)
    ranked = [*(name for name in names if name.is_bare), *others]
    return next((name for name in ranked if name.split), names[-1])
