"""Remembers the functions and classes that this process has received by value, as a script's are.

No module has them, and pickle and multiprocessing look both up by name.
"""

from __future__ import annotations

import itertools
import multiprocessing.process
import os
import weakref
from typing import Any, NamedTuple

CodeKey = tuple[int, int]
"""The pid of the process that received the code, and a number."""


class Receipt(NamedTuple):
    key: CodeKey
    earlier_children: frozenset[int]
    """The processes that multiprocessing had started by then, which therefore lack the code."""


received_code: weakref.WeakKeyDictionary[Any, Receipt] = weakref.WeakKeyDictionary()
code_by_key: weakref.WeakValueDictionary[CodeKey, Any] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def child_processes() -> list[Any]:
    """Unlike `active_children`, this does not reap them while another thread joins one."""
    return list(multiprocessing.process._children)  # type: ignore[attr-defined]


def register_received(value: Any) -> None:
    if value not in received_code:
        key = os.getpid(), next(_numbers)
        received_code[value] = Receipt(key, frozenset(map(id, child_processes())))
        code_by_key[key] = value
    if value.__module__ == "__main__":
        _by_name[value.__qualname__] = value


def script_attribute(name: str) -> Any:
    """Is the `__getattr__` of a proc's `__main__`. It gives the latest copy of that name."""
    if (found := _by_name.get(name)) is None:
        raise AttributeError(f"no function or class {name!r} of the script has come to this proc")
    return found
