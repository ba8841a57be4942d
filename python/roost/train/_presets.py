"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._models.presets import PRESETS

__all__ = ["PRESETS"]
