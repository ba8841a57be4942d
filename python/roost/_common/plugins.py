"""Lets a package offer names that a higher one implements, without importing that one.

`roost/__init__.py`, which is above all of them, declares the module of each plugin. It is imported
when one of its names is first used.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from typing import Any

_modules: dict[str, str] = {}


def declare(plugin: str, module: str) -> None:
    _modules[plugin] = module


def load(plugin: str) -> Any:
    return importlib.import_module(_modules[plugin])


class Method:
    """A method of a class, which is the plugin's function of the same name."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(load(self._plugin), self._name).__get__(instance, owner)


def module_getattr(module: str, plugin: str, names: Collection[str]) -> Callable[[str], Any]:
    """Gives a `__getattr__` for a module, which takes these names from the plugin."""

    def get(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(load(plugin), name)

    return get
