"""Lets multiprocessing, and so process pools and data loaders, send a script's code.

A child does not run the script. One that was forked has its parent's copies, and any other gets
them by value.
"""

from __future__ import annotations

import multiprocessing
import os
import types
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from roost import _core
from roost.actor._copies import Arrival, Key, arrivals, by_key, children
from roost.actor._pickling import CachedFunction, Pickler, dumps, unpack

_ID = "__roost_globals__"
_all_globals: dict[int, dict[str, Any]] = {}


def teach_multiprocessing() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[assignment,method-assign]


def _reduce(pickler: ForkingPickler, value: object) -> Any:
    is_code = isinstance(value, (type, types.FunctionType, CachedFunction))
    if not is_code or (arrival := arrivals.get(value)) is None:
        return NotImplemented
    return _load, (arrival.key, None if _is_inherited(arrival) else dumps(value, _SharingPickler))


def _is_inherited(arrival: Arrival) -> bool:
    """By all who may get the message. Its globals may then be large, or impossible to pickle."""
    started = children()
    if arrival.key[0] == os.getpid() and (multiprocessing.parent_process() or not started):
        return False
    return get_spawning_popen() is None and all(
        getattr(child._popen, "method", None) == "fork"
        and id(child) not in arrival.earlier_children
        for child in started
    )


def _load(key: Key, body: bytes | None) -> Any:
    if (known := by_key.get(key)) is not None:
        return known
    if body is None:
        raise ImportError("a function or class of the script was sent before this process started")
    teach_multiprocessing()  # For the results.
    return unpack(body, renews_classes=False)


class _SharingPickler(Pickler):
    """Functions that share their globals here do so there: a pool's initializer sets them."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.FunctionType) and value in arrivals:
            own = value.__globals__
            names = {key: own[key] for key in own.keys() & {"__name__", "__package__", "__file__"}}
            shared = _Globals(own.setdefault(_ID, _core.random_id()), names)
            self.globals_ref.setdefault(id(own), shared)
        return super().reducer_override(value)


class _Globals(NamedTuple):
    id: int
    names: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_for, tuple(self)


def _globals_for(number: int, names: dict[str, Any]) -> dict[str, Any]:
    return _all_globals.setdefault(number, {**names, _ID: number})
