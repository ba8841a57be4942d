"""Tells which objects the program's other threads may still use, as the process ends."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_identity: Callable[[object], int] = object.__hash__  # Unlike id(), it calls no audit hook.


def out_of_reach(values: list[object], functions: Iterable[FunctionType]) -> list[object]:
    """Those of the values that no other thread can get at. `functions` lead to all globals."""
    frames = list(_frames_of_other_threads())
    if not (frames and values):
        return values
    # A frame does not show its temporaries, so what no global holds may be one of them.
    held = _closure([sys.modules, *(each.__globals__ for each in functions)], _held_by)
    used = _closure([each for frame in frames for each in _used_in(frame)], _used_by)
    return [each for each in values if _identity(each) in held and _identity(each) not in used]


def _frames_of_other_threads() -> Iterator[FrameType]:
    """Roost's own threads, which run on to the end, use none of the program's objects."""
    for thread, top in sys._current_frames().items():
        frames = {frame: _package_of(frame) for frame, _ in traceback.walk_stack(top)}
        is_ours = set(frames.values()) - sys.stdlib_module_names == {"roost"}
        if thread != threading.get_ident() and not is_ours:
            yield from (frame for frame, package in frames.items() if package != "roost")


def _package_of(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")  # A module that runs as __main__ has its name there.
    return str(getattr(spec, "name", frame.f_globals.get("__name__"))).partition(".")[0]


def _closure(layer: list[Any], step: Callable[[list[Any]], list[Any]]) -> dict[int, object]:
    found: dict[int, object] = {}
    while layer:
        new = {key: each for each in layer if (key := _identity(each)) not in found}
        found |= new
        layer = list(filter(gc.is_tracked, step(list(new.values()))))
    return found


def _held_by(values: list[Any]) -> list[Any]:
    return gc.get_referents(*values)


def _used_by(values: list[Any]) -> list[Any]:
    """Of a module's globals, only those that some code names."""
    used = []
    for value in values:
        if type(value) is FunctionType:
            used += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            used += _named_in(value.__code__, value.__globals__)
        elif not (_is_module(value) or (type(value) is dict and "__builtins__" in value)):
            used += gc.get_referents(value)
    return used


def _used_in(frame: FrameType) -> list[Any]:
    return [*frame.f_locals.values(), *_named_in(frame.f_code, frame.f_globals)]


def _named_in(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    """Among its globals, and in the modules that it names."""
    codes, found = [code], []
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    names = {name for each in codes for name in (*each.co_names, *each.co_freevars)}
    for place in (scopes := [scope, sys.modules]):
        found += (values := list(map(place.get, names)))
        # A lazy module would take any getattr for a wish to import.
        for inner in (object.__getattribute__(v, "__dict__") for v in values if _is_module(v)):
            scopes += [] if any(inner is known for known in scopes) else [inner]
    return found


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)
