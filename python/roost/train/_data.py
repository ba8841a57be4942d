"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._dataset.files import describe_splits
from roost.train._dataset.prepare import tokenize

__all__ = ["describe_splits", "tokenize"]
