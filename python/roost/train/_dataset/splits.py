"""Tells the training, validation and test splits of a dataset by the names of its files."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roost.train._dataset.formats import is_code, plain_name


class Split(enum.Enum):
    TRAIN = enum.auto()
    VALIDATION = enum.auto()
    TEST = enum.auto()
    OTHER = enum.auto()
    """One that a dataset declares under any other name."""


HELD_OUT = (Split.VALIDATION, Split.TEST)
# These are the keywords of the Hugging Face Hub, and two more.
_KEYWORDS = {
    **dict.fromkeys(["train", "training"], Split.TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], Split.VALIDATION),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout", "heldout"], Split.TEST),
}
_KEYWORD = re.compile(
    rf"(?<![^\W\d_])({'|'.join(_KEYWORDS)})(?:[-_ ]?(?:set|data|split))?(?![^\W\d_])"
)
_NUMBERING = re.compile(r"\d+-of-\d+.*|[\W\d_]")
# Source code has the keywords in its names too, as in train.py, so prose is told by its suffix.
_PROSE_SUFFIXES = {".txt", ".text", ".raw", ".tokens", *(f".{word}" for word in _KEYWORDS)}


class _Part(NamedTuple):
    """The name of a file, or of one of the folders in its path."""

    split: Split | None
    """The one whose keyword is in the name."""
    stem: tuple[str, ...]
    """The path up to here without the keyword and numbers, which is the same for all splits."""
    is_last: bool

    @property
    def is_keyword_alone(self) -> bool:
        return not self.stem[-1]


def split_named(name: str) -> Split | None:
    """Returns the split of the last keyword in the name."""
    words = _KEYWORD.findall(name.lower())
    return _KEYWORDS[words[-1]] if words else None


def splits_by_name(
    paths: Sequence[Path], are_records: bool, is_listing: bool, has_training: bool = False
) -> list[Split | None]:
    """Returns the split of each path, or None where its name does not clearly tell one.

    Once a name says "train", and among a folder's records, any keyword of a held-out split counts.
    Elsewhere it may be there by chance, as in "blood test.txt". There it must be the whole name,
    or all that sets the name apart from another.

    Args:
        paths: Files or folders.
        are_records: Whether they hold records, and not plain text.
        is_listing: Whether they are the files of one folder, and not given one by one.
        has_training: Whether one of them is known to have a training split inside.
    """
    no_splits: list[Split | None] = [None] * len(paths)
    if not paths:
        return no_splits
    paths = [path.absolute() for path in paths]
    shared = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    parts = [_deciding_part(path, shared) for path in paths]
    suffixes = [plain_name(path).suffix for path in paths]
    named = [p for p, path in zip(parts, paths, strict=True) if p.split and not is_code(path)]
    are_all_named, are_most_named = all(p.split for p in parts), 2 * len(named) >= len(paths)
    train_depths = {len(part.stem) for part in named if part.split is Split.TRAIN}
    is_prose = 2 * sum(each in _PROSE_SUFFIXES or not each for each in suffixes) >= len(paths)
    may_be_code = is_listing and not (are_records or is_prose or are_all_named)
    if may_be_code and not (train_depths and (are_most_named or not any(map(is_code, paths)))):
        return no_splits
    held_stems = {part.stem for part in parts if part.split in HELD_OUT}
    train_stems = {
        p.stem for p in parts if p.split is Split.TRAIN or not (p.split or p.is_keyword_alone)
    }

    def keyword_counts(part: _Part, suffix: str) -> bool:
        if part.split in HELD_OUT and (train_depths or has_training):
            # A path that was given may lead through any folder, such as /home/dev.
            if is_listing or part.is_last or len(part.stem) in train_depths:
                return True
        elif train_depths and held_stems and are_most_named:
            return True
        is_data = are_records or suffix in _PROSE_SUFFIXES
        if part.stem in (held_stems if part.split is Split.TRAIN else train_stems):
            return is_data or are_all_named or not suffix
        if are_records and is_listing:
            return part.is_keyword_alone or part.split in HELD_OUT
        return is_data and part.is_keyword_alone and part.is_last

    splits = [
        part.split if keyword_counts(part, suffix) else None
        for part, suffix in zip(parts, suffixes, strict=True)
    ]
    # With nothing else to train on, a file such as test.txt is just what the user is trying out.
    is_dataset = are_records and is_listing and (len(set(splits)) > 1 or parts[0].is_keyword_alone)
    return splits if is_dataset or has_training or set(splits) - {*HELD_OUT} else no_splits


def _deciding_part(path: Path, shared: int) -> _Part:
    """Picks the part of a path that tells its split, after the first `shared` parts.

    That is the outermost part that is a keyword alone. Otherwise a held-out split comes before the
    training split, and the file's name before those of its folders.
    """
    file = plain_name(path)
    names = [*path.parts[shared:-1], file.name if split_named(file.suffix) else file.stem]
    parts = [
        _Part(
            split_named(name),
            (*names[:depth], _NUMBERING.sub("", _KEYWORD.sub("", name.lower()))),
            depth == len(names) - 1,
        )
        for depth, name in enumerate(names)
    ]
    others = sorted([parts[-1], *parts], key=lambda part: part.split not in HELD_OUT)
    ranked = [*(part for part in parts if part.is_keyword_alone), *others]
    return next((part for part in ranked if part.split), parts[-1])
