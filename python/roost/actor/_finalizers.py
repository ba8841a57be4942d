"""Does what programs rely on Python to do at exit, without tearing the interpreter down.

That is slow once torch is imported, and a trainer still has to report its end. Objects that the
program's other threads may still use are not finalized.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from roost._common.objects import instances, module_globals

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# The process still needs these, and they hold nothing back: generators, event loops, descriptors.
_STILL_IN_USE = {"builtins", "_io", "asyncio", "_asyncio", "socket", "_socket", "roost"}
_ARCHIVES = {"gzip", "bz2", "lzma", "zipfile"}
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, types.FrameType)


_identity: Callable[[object], int] = object.__hash__  # Unlike id(), it calls no audit hook.


def flush_files() -> None:
    """Flushes the files of Python and of the C library."""
    for file in instances(lambda kind: issubclass(kind, _BUFFERED)):
        _flush(file)
    ctypes.CDLL(None).fflush(None)


def finalize(closes_archives: bool = False) -> None:
    """Runs the `atexit` functions, and then the finalizers of what no other thread can reach.

    With `closes_archives` those are closed in any case, which gives their users an exception.
    """
    atexit._run_exitfuncs()
    _run_finalizers(closes_archives)
    gc.collect()  # Native objects have only destructors.
    flush_files()


def _run_finalizers(closes_archives: bool) -> None:
    found = instances(lambda kind: kind is types.FunctionType or _has_finalizer(kind))
    functions = [each for each in found if type(each) is types.FunctionType]
    files = [each for each in found if issubclass(type(each), _BUFFERED)]
    others = [each for each in found if not issubclass(type(each), _BUFFERED + _NOT_FOLLOWED)]
    archives = [each for each in others if closes_archives and _package_of(type(each)) in _ARCHIVES]
    chosen = set(map(id, [*archives, *files, *_unused_by_other_threads(others, functions)]))
    due = [each for each in found if id(each) in chosen]
    due.sort(key=lambda value: _package_of(type(value)) not in sys.stdlib_module_names)
    for value in _owners_first(due):
        if issubclass(type(value), _BUFFERED):
            _flush(value)
        else:  # Unlike a call of __del__, this happens only once.
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))


def _flush(file: Any) -> None:
    # It may wrap any object, which another thread may be closing just now.
    with contextlib.suppress(Exception):
        file.flush()


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _has_finalizer(kind: type) -> bool:
    return issubclass(kind, _BUFFERED) or (
        any("__del__" in vars(base) for base in kind.__mro__)
        and _package_of(kind) not in _STILL_IN_USE
    )


def _owners_first(values: list[object]) -> list[object]:
    """Sorts each value before those that it holds, such as a logger before its gzip file.

    Otherwise the last comes first.
    """
    wanted, order = set(map(id, values)), []
    seen: set[int] = set()
    stack: list[tuple[object, list[object]]] = [(None, values[::-1])]
    while stack:
        owner, held = stack[-1]
        if not held:
            stack.pop()
            if id(owner) in wanted:
                order.append(owner)
        elif id(value := held.pop()) not in seen and not issubclass(type(value), _NOT_FOLLOWED):
            seen.add(id(value))
            stack.append((value, list(filter(gc.is_tracked, gc.get_referents(value)))))
    return order[::-1]


def _unused_by_other_threads(
    values: list[object], functions: Iterable[FunctionType]
) -> list[object]:
    """Gives the values that no other thread can get at. `functions` lead to all globals."""
    frames = list(_frames_of_other_threads())
    if not (frames and values):
        return values
    # A frame does not show its temporaries, so what no global holds may be one of them.
    held = _closure([sys.modules, *(each.__globals__ for each in functions)], _held_by)
    used = _closure([each for frame in frames for each in _used_in(frame)], _used_by)
    return [each for each in values if _identity(each) in held and _identity(each) not in used]


def _frames_of_other_threads() -> Iterator[FrameType]:
    """Leaves out Roost's own threads, which use none of the program's objects."""
    for thread, top in sys._current_frames().items():
        frames = {frame: _package_of_frame(frame) for frame, _ in traceback.walk_stack(top)}
        is_ours = set(frames.values()) - sys.stdlib_module_names == {"roost"}
        if thread != threading.get_ident() and not is_ours:
            yield from (frame for frame, package in frames.items() if package != "roost")


def _package_of_frame(frame: FrameType) -> str:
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
    """Like `_held_by`, but of a module's globals it gives only those that some code names."""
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
    """Gives what the code names among its globals, and in the modules that it names."""
    codes, found = [code], []
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    names = {name for each in codes for name in (*each.co_names, *each.co_freevars)}
    for namespace in (scopes := [scope, sys.modules]):
        found += (values := list(map(namespace.get, names)))
        for inner in (module_globals(each) for each in values if _is_module(each)):
            scopes += [] if any(inner is known for known in scopes) else [inner]
    return found


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)
