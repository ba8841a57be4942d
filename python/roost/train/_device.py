"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._training.device import autocast_type, choose_device

__all__ = ["choose_device", "half_type"]
half_type = autocast_type
