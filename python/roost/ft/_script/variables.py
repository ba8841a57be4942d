"""Finds what the script's own variables lead to."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType, GeneratorType, MethodType, SimpleNamespace
from typing import Any

import torch

from roost._common.objects import module_globals
from roost._run.snapshot import is_library

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 100  # Of one container. Further ones are mostly more of the same.
_LEAVES = {type(None), bool, int, float, str, bytes}

Found = list[tuple[str, Any]]
"""Objects, each with an expression of the script that leads to it."""


def script_frames() -> list[FrameType]:
    """Returns this thread's frames that run the user's code, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if _is_in_script(frame.f_code.co_filename)]


def variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = frame.f_globals | dict(own)
    # Before Python 3.13 the frame keeps this copy, and its tensors. The script may hold it too.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3:
        own.clear()
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def script_variables() -> Found:
    return [each for frame in script_frames() for each in variables_of(frame).items()]


def reach(roots: Iterable[tuple[str, Any]], beside: Iterable[Any] = ()) -> Found:
    """Finds what the roots lead to, through containers, iterators and the script's own objects.

    It leaves out all that the objects in `beside` lead to.
    """
    others = [("", each) for each in beside]
    found, seen = [], {id(each) for _, each in reach(others)} if others else set()
    queue = collections.deque(roots)
    while queue:
        label, value = queue.popleft()
        if type(value) in _LEAVES or id(value) in seen:
            continue
        seen.add(id(value))
        found.append((label, value))
        if len(found) + len(queue) < _MAX_OBJECTS:
            queue.extend(_parts(label, value))
    return found


def attributes_of(value: object) -> Mapping[str, Any]:
    """It runs no `__getattr__`, which in a lazy object may do anything."""
    with contextlib.suppress(AttributeError):
        return dict(module_globals(value))
    return {}


def integers_of(value: object) -> dict[str, int]:
    """Returns the integers among its attributes, or among the variables that a function uses."""
    pairs = _used_by(value) if type(value) is FunctionType else attributes_of(value).items()
    return {name: each for name, each in pairs if type(each) is int}


def methods_in_script(kind: type) -> list[FunctionType]:
    bases = (base for base in kind.__mro__ if base.__module__ != "builtins")
    members = (each for base in bases for each in list(vars(base).values()))
    functions = (each for each in members if type(each) is FunctionType)
    return [each for each in functions if _is_in_script(each.__code__.co_filename)]


def _parts(label: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _MAX_ITEMS))
        return [(f"{label}[{k!r}]" if type(k) is str else label, v) for k, v in items]
    if issubclass(kind, list | tuple):
        return zip(itertools.repeat(label), list(itertools.islice(value, _MAX_ITEMS)))
    if kind is FunctionType:
        return _used_by(value)
    if kind is GeneratorType and not _is_in_script(value.gi_code.co_filename):
        return []
    if kind in (MethodType, FrameType, functools.partial) or issubclass(kind, Iterator):
        named = ((f"{label}.{name}", each) for name, each in attributes_of(value).items())
        return [*named, *zip(itertools.repeat(label), gc.get_referents(value))]
    if issubclass(kind, torch.nn.Module | torch.Tensor | type):
        return []
    methods = methods_in_script(kind)
    if methods or hasattr(kind, "state_dict") or kind is SimpleNamespace:
        named = ((f"{label}.{name}", each) for name, each in attributes_of(value).items())
        return [*named, *zip(itertools.repeat(label), methods)]
    return []


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, names = function.__code__, function.__globals__
    if not _is_in_script(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    for each in (code, *filter(inspect.iscode, code.co_consts)):
        yield from ((name, names[name]) for name in each.co_names if name in names)


def _is_in_script(file: str) -> bool:
    return not (file.startswith("<frozen") or is_library(file))
