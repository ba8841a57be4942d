"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._dataset.cache import TokenCache

__all__ = ["TokenCache"]
