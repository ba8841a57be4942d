"""Lets a stored run resume on the very tokens that it began with.

A run's first event records the version of the rules by which it reads its data, as `data_rules`.
Runs of the first release record none, and have version 1. Under that version every file is trained
on, whatever its split, and a special token that the text spells out is encoded as ordinary text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from roost.train._dataset.files import DataFile, Dataset, expand, find_data
from roost.train._dataset.formats import Format, format_of


class DataRules:
    """The rules of the run whose first event is `started`, or for None, those of a new run."""

    def __init__(self, started: Mapping[str, Any] | None) -> None:
        self.version = 2 if started is None else int(started.get("data_rules", 1))
        self.reads_special = self.version > 1

    def find_data(self, names: Sequence[str], field: str) -> Dataset:
        if self.version > 1 or not names:
            return find_data(names, field)
        files = []
        for name in names:
            formats = {path: format_of(path) for path in expand(name)[1]}
            if Format.TEXT in formats.values():
                formats = dict.fromkeys(formats, Format.TEXT)
            files += [DataFile(*each, name, is_format_certain=True) for each in formats.items()]
        return Dataset(files)
