"""Finds the values that must be sent by their name in a module, because a copy would not do."""

from __future__ import annotations

import functools
import importlib
import sys
import types
import weakref
from typing import Any, NamedTuple

import cloudpickle

from roost._common.objects import module_globals

_classes: weakref.WeakKeyDictionary[type, Imported | None] = weakref.WeakKeyDictionary()


class Imported(NamedTuple):
    """Is unpickled as the receiver's own attribute of a module."""

    module: str
    name: str
    kind: str
    """The name of its type."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, tuple(self)


def _import(module: str, name: str, kind: str) -> Any:
    value = getattr(importlib.import_module(module), name, None)
    if type(value).__name__ != kind:
        raise ImportError(
            f"{module}.{name} cannot be copied, and to import {module} does not make that {kind}; "
            "make it in the actor"
        )
    return value


def find_imported(value: object) -> Imported | None:
    """Finds a module that has the value as an attribute, which takes milliseconds.

    Modules are listed as their imports end, so the one that defines it comes first.
    """
    by_value = cloudpickle.list_registry_pickle_by_value()
    for module_name, module in sys.modules.copy().items():
        if not issubclass(type(module), types.ModuleType):
            continue
        attributes = module_globals(module)
        if (
            attributes.get("__spec__") is None
            or attributes.get("__name__") in ("__main__", "builtins")
            or any(f"{module_name}.".startswith(f"{package}.") for package in by_value)
        ):
            continue
        for name, attribute in attributes.copy().items():
            if attribute is value:
                return Imported(module_name, name, type(value).__name__)
    return None


_find_sentinel = functools.lru_cache(1024)(find_imported)


def find_misnamed_class(cls: type) -> Imported | None:
    """Finds a class that is not where its own names say, as is true of many native ones."""
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
        return None
    if cls not in _classes:
        _classes[cls] = find_imported(cls)
    return _classes[cls]


def reduce_by_name(value: Any) -> Any:
    """Reduces a value other than a class or a function. Gives None if it is to be copied."""
    found, kind = None, type(value)
    if kind is object:  # A sentinel, which is nothing but its identity.
        found = _find_sentinel(value)
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        # With copies of these modules' hidden generators, all procs would draw the same numbers.
        name = getattr(value, "__name__", "")
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                found = Imported(module, name, kind.__name__)
    elif issubclass(kind, types.ModuleType) and kind is not types.ModuleType:
        name = value.__name__  # Such as torch.backends.cudnn.
        return (importlib.import_module, (name,)) if sys.modules.get(name) is value else None
    return found and found.__reduce__()
