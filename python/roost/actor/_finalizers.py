"""Does what Python does at exit that programs rely on, short of tearing itself down.

That is slow once torch is in, and a trainer still has to report its end.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import types
from typing import Any

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# The process still needs these, and they hold nothing back: generators, event loops, descriptors.
_STILL_IN_USE = {"builtins", "_io", "asyncio", "_asyncio", "socket", "_socket", "roost"}
_LEAD_EVERYWHERE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def flush_files() -> None:
    """Python's and C's. What was made before the proc's fork is not among the objects."""
    for value in gc.get_objects():
        if issubclass(type(value), _BUFFERED):
            _flush(value)
    ctypes.CDLL(None).fflush(None)


def finalize() -> None:
    """Runs the `atexit` functions, and then each finalizer, even if something holds its object."""
    atexit._run_exitfuncs()
    for value in _owners_first(_with_finalizers()):
        if issubclass(type(value), _BUFFERED):
            _flush(value)
        else:  # Unlike a call of __del__, this happens only once.
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))
    gc.collect()  # Native objects have only destructors.
    flush_files()


def _flush(file: Any) -> None:
    with contextlib.suppress(OSError, ValueError):
        file.flush()


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _with_finalizers() -> list[object]:
    """The standard library's come first."""
    everything = gc.get_objects()
    kinds = {
        id(kind)
        for kind in {id(type(value)): type(value) for value in everything}.values()
        if issubclass(kind, _BUFFERED)
        or (
            any("__del__" in vars(base) for base in kind.__mro__)
            and _package_of(kind) not in _STILL_IN_USE
        )
    }
    found = [value for value in everything if id(type(value)) in kinds]
    return sorted(found, key=lambda value: _package_of(type(value)) not in sys.stdlib_module_names)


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
