"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._models.build import flops_per_token
from roost.train._training.device import peak_flops

__all__ = ["flops_per_token", "peak_flops"]
