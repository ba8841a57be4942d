"""Reaches objects and variables of the script that nobody has handed to Roost."""

from __future__ import annotations

import ctypes
import dis
import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from roost._common.objects import instances
from roost._run.snapshot import is_library


def subclasses(base: type) -> list[type]:
    """Returns the class itself, and all that derive from it."""
    found = {id(base): base}
    for kind in (queue := [base]):
        children: list[type] = type.__subclasses__(kind)
        queue += [found.setdefault(id(each), each) for each in children if id(each) not in found]
    return queue


def alive(
    base: type, is_wanted: Callable[[Any], bool], is_new: Callable[[Any], bool] = lambda _: True
) -> list[Any]:
    """Finds a class's instances. It goes through all objects, so it is not for every step."""
    kinds = set(map(id, subclasses(base)))

    def search() -> list[Any]:
        return list(filter(is_wanted, instances(lambda kind: id(kind) in kinds)))

    if any(map(is_new, found := search())):  # It may be garbage, on this replica alone.
        del found
        gc.collect()
        return search()
    return found


def bind_loop_variable(frame: FrameType, value: object) -> None:
    """Sets the variable of the frame's `for` statement, as if its iterator had given that value."""
    # A library's generator, such as tqdm's, hands the steps on.
    while frame.f_code.co_flags & inspect.CO_GENERATOR and is_library(frame.f_code.co_filename):
        assert frame.f_back is not None
        frame = frame.f_back
    here = (each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
    loop, store = itertools.islice((each for each in here if each.opname != "EXTENDED_ARG"), 2)
    if loop.opname == "FOR_ITER" and store.opname.startswith("STORE_"):
        name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
        (frame.f_globals if store.opname == "STORE_GLOBAL" else frame.f_locals)[name] = value
        if sys.version_info < (3, 13):  # Until then, f_locals is a copy in a function.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def name_in_script(value: object) -> str:
    kind = type(value).__name__
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("roost.", "torch.")):
            for name, each in frame.f_locals.items():
                if each is value:
                    return f"the {kind} `{name}`"
    return f"a {kind}"
