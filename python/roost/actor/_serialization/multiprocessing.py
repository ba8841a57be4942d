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
from roost.actor._serialization.bodies import CachedFunction, Pickler, dumps, unpack
from roost.actor._serialization.by_value import (
    CodeKey,
    Receipt,
    child_processes,
    code_by_key,
    received_code,
)

_ID = "__roost_globals__"
_all_globals: dict[int, dict[str, Any]] = {}


def install_reducer() -> None:
    """Makes multiprocessing's pickler handle code that this process has received by value."""
    ForkingPickler.reducer_override = _reduce  # type: ignore[assignment,method-assign]


def _reduce(pickler: ForkingPickler, value: object) -> Any:
    is_code = isinstance(value, (type, types.FunctionType, CachedFunction))
    if not is_code or (receipt := received_code.get(value)) is None:
        return NotImplemented
    return _load, (receipt.key, None if _is_inherited(receipt) else dumps(value, _SharingPickler))


def _is_inherited(receipt: Receipt) -> bool:
    """Says whether all who may get the message have the code from a fork.

    Then it need not be sent, and its globals may be large, or impossible to pickle.
    """
    started = child_processes()
    if receipt.key[0] == os.getpid() and (multiprocessing.parent_process() or not started):
        return False
    return get_spawning_popen() is None and all(
        getattr(child._popen, "method", None) == "fork"
        and id(child) not in receipt.earlier_children
        for child in started
    )


def _load(key: CodeKey, body: bytes | None) -> Any:
    if (known := code_by_key.get(key)) is not None:
        return known
    if body is None:
        raise ImportError("a function or class of the script was sent before this process started")
    install_reducer()  # The child needs it to send its results back.
    return unpack(body, renews_classes=False)


class _SharingPickler(Pickler):
    """Keeps globals shared between functions, since a pool's initializer sets them for others."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.FunctionType) and value in received_code:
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
