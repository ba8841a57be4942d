"""The functions and classes that have come to this process by value, as those of a script do.

No module has them, and pickle and multiprocessing look for both by name.
"""

from __future__ import annotations

import itertools
import multiprocessing.process
import os
import weakref
from typing import Any, NamedTuple

Key = tuple[int, int]
"""The process that it came to, and a number."""


class Arrival(NamedTuple):
    key: Key
    earlier_children: frozenset[int]
    """The processes that multiprocessing had started by then, and that so lack it."""


arrivals: weakref.WeakKeyDictionary[Any, Arrival] = weakref.WeakKeyDictionary()
by_key: weakref.WeakValueDictionary[Key, Any] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def children() -> list[Any]:
    """`active_children` would reap them, under another thread that joins one."""
    return list(multiprocessing.process._children)  # type: ignore[attr-defined]


def note_arrival(value: Any) -> None:
    if value not in arrivals:
        key = os.getpid(), next(_numbers)
        arrivals[value] = Arrival(key, frozenset(map(id, children())))
        by_key[key] = value
    if value.__module__ == "__main__":
        _by_name[value.__qualname__] = value


def of_script(name: str) -> Any:
    """The `__getattr__` of a proc's `__main__`. It gives the latest copy."""
    if (found := _by_name.get(name)) is None:
        raise AttributeError(f"no function or class {name!r} of the script has come to this proc")
    return found
