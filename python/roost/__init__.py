"""Roost keeps training going through faults, on an actor runtime.

`roost.actor` has the actors and meshes, and needs no torch. `roost.ft` has the training loop.
"""

from roost._core import GpuError, RoostError
from roost._device import local_device

__all__ = ["GpuError", "RoostError", "local_device"]
