"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._models.memory import estimate_memory

estimate = estimate_memory
