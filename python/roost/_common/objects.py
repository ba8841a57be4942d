"""Looks at the interpreter's objects without running their code."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from typing import Any


def instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Gives the objects whose type is wanted, among those that the garbage collector tracks.

    In a proc these are the ones made since its fork. There may be millions, so `is_wanted` is
    asked only once for each type.
    """
    everything = gc.get_objects()
    kinds = list(map(type, everything))
    try:
        distinct = set(kinds)
    except TypeError:  # A metaclass that defines only __eq__ makes its classes unhashable.
        return list(itertools.compress(everything, map(is_wanted, kinds)))
    wanted = set(filter(is_wanted, distinct))
    return list(itertools.compress(everything, map(wanted.__contains__, kinds)))


def module_globals(module: object) -> dict[str, Any]:
    """Like `vars`, but a lazily loaded module does not take this for a reason to load."""
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes
