"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._dataset.files import Dataset, find_data
from roost.train._dataset.legacy import DataRules

__all__ = ["find_data", "find_unsplit_data"]


def find_unsplit_data(names: tuple[str, ...]) -> Dataset:
    return DataRules({}).find_data(names, "text")
