"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._training.loop import train

__all__ = ["train"]
