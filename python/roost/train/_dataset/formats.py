"""Tells a data file's format and compression from its name."""

from __future__ import annotations

import enum
import re
from pathlib import PurePath

COMPRESSIONS = {
    **dict.fromkeys([".gz", ".gzip"], "gzip"),
    **dict.fromkeys([".zst", ".zstd"], "zstd"),
    **{f".{name}": name for name in ("bz2", "xz", "lzma", "lz4", "zip")},
}


class Format(enum.Enum):
    """The names are part of the token cache's keys."""

    TEXT = enum.auto()
    JSON_LINES = enum.auto()
    CSV = enum.auto()
    PARQUET = enum.auto()
    ARROW = enum.auto()


_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl", ".json"], Format.JSON_LINES),
    **dict.fromkeys([".csv", ".tsv"], Format.CSV),
    **dict.fromkeys([".parquet", ".pq"], Format.PARQUET),
    **dict.fromkeys([".arrow", ".feather"], Format.ARROW),
}
_CODE = re.compile(
    r"\.(pyi?|pyx|ipynb|[ch](c|h|pp|xx)?|cuh?|rs|go|java|kt|scala|swift|[jt]sx?|rb|php|lua|r|sh)"
)


def plain_name(path: PurePath) -> PurePath:
    """Returns the file's name in lower case, without the suffix of its compression."""
    name = PurePath(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSIONS else name


def is_code(path: PurePath) -> bool:
    return bool(_CODE.fullmatch(path.suffix.lower()))


def format_of(path: PurePath) -> Format:
    return _FORMATS.get(plain_name(path).suffix, Format.TEXT)
