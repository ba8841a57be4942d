"""Does what Python does at exit that programs rely on, short of tearing itself down.

That is slow once torch is in, and a trainer still has to report its end.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from roost.actor._reach import out_of_reach

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# The process still needs these, and they hold nothing back: generators, event loops, descriptors.
_STILL_IN_USE = {"builtins", "_io", "asyncio", "_asyncio", "socket", "_socket", "roost"}
_ARCHIVES = {"gzip", "bz2", "lzma", "zipfile"}
_LEAD_EVERYWHERE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def flush_files() -> None:
    """Python's and C's."""
    for file in _instances(lambda kind: issubclass(kind, _BUFFERED)):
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
    found = _instances(lambda kind: kind is types.FunctionType or _has_finalizer(kind))
    functions = [each for each in found if type(each) is types.FunctionType]
    files = [each for each in found if issubclass(type(each), _BUFFERED)]
    others = [each for each in found if not issubclass(type(each), _BUFFERED + _LEAD_EVERYWHERE)]
    archives = [each for each in others if closes_archives and _package_of(type(each)) in _ARCHIVES]
    chosen = set(map(id, [*archives, *files, *out_of_reach(others, functions)]))
    due = [each for each in found if id(each) in chosen]
    due.sort(key=lambda value: _package_of(type(value)) not in sys.stdlib_module_names)
    for value in _owners_first(due):
        if issubclass(type(value), _BUFFERED):
            _flush(value)
        else:  # Unlike a call of __del__, this happens only once.
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))


def _flush(file: Any) -> None:
    with contextlib.suppress(OSError, ValueError):
        file.flush()


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _has_finalizer(kind: type) -> bool:
    return issubclass(kind, _BUFFERED) or (
        any("__del__" in vars(base) for base in kind.__mro__)
        and _package_of(kind) not in _STILL_IN_USE
    )


def _instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Those made since the proc's fork. No Python code runs for each, as there may be millions."""
    everything = gc.get_objects()
    kinds = list(map(type, everything))
    wanted = set(filter(is_wanted, set(kinds)))
    return list(itertools.compress(everything, map(wanted.__contains__, kinds)))


def _owners_first(values: list[object]) -> list[object]:
    """Each before those that it holds, and otherwise last first: a logger before its gzip file."""
    wanted, order = set(map(id, values)), []
    seen: set[int] = set()
    stack: list[tuple[object, list[object]]] = [(None, values[::-1])]
    while stack:
        owner, held = stack[-1]
        if not held:
            stack.pop()
            if id(owner) in wanted:
                order.append(owner)
        elif id(value := held.pop()) not in seen and not issubclass(type(value), _LEAD_EVERYWHERE):
            seen.add(id(value))
            stack.append((value, list(filter(gc.is_tracked, gc.get_referents(value)))))
    return order[::-1]
