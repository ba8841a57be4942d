"""Roost keeps training going through faults, on an actor runtime.

`roost.actor` has the actors and meshes, and needs no torch. `roost.ft` has the training loop.
"""

from roost._core import RoostError

__all__ = ["RoostError"]
