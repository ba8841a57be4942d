"""The plain numbers and flags of modules, which no state_dict has."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch

from roost.ft._seeds import derive_seed

_NUMBERS = (bool, int, float)

Place = tuple[str, str]
"""A module's name, and the attribute's."""


class Attributes:
    """Those that the loop's body changes are state, like a rate of dropout that it raises.

    What a forward pass changes mostly belongs to a cache, which another process has to fill itself.
    """

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self._modules = modules
        self._places = [
            (name, key)
            for name, module in modules.items()
            for key, value in vars(module).items()
            if type(value) in _NUMBERS
            # Most are the sizes of torch's own layers.
            and not (type(value) is int and key in getattr(module, "__constants__", ()))
        ]
        self._owners = [vars(modules[name]) for name, _ in self._places]
        self._keys = [key for _, key in self._places]
        self._values = self._read()
        self._in_state: set[Place] = set()
        self._modes: int | None = None

    def changes(self) -> dict[Place, Any]:
        """Since the last call, each with the value that it had."""
        before, self._values = self._values, self._read()
        if all(map(operator.is_, before, self._values)):
            return {}
        self._modes = None
        return {
            place: old
            for place, old, new in zip(self._places, before, self._values, strict=True)
            if type(old) in _NUMBERS and type(new) in _NUMBERS and old != new
        }

    def keep_changes(self) -> None:
        """Those since the last look are the script's own."""
        for name, key in self.changes():
            module = self._modules[name]
            has_cache = any(map(torch.is_tensor, vars(module).values()))
            if key == "training" or not (has_cache or module._non_persistent_buffers_set):
                self._in_state.add((name, key))

    def modes(self) -> int:
        """A digest of which modules were in eval mode at the last look."""
        if self._modes is None:
            pairs = zip(self._places, self._values, strict=True)
            names = (name for (name, key), value in pairs if key == "training" and not value)
            self._modes = derive_seed(*sorted(names))
        return self._modes

    def values_of(self, places: Collection[Place]) -> dict[Place, Any]:
        return {(name, key): getattr(self._modules[name], key) for name, key in sorted(places)}

    def state(self) -> dict[Place, Any]:
        return self.values_of(self._in_state)

    def assign(self, values: Mapping[Place, Any], as_state: bool = True) -> None:
        for (name, key), value in values.items():
            if name in self._modules:
                setattr(self._modules[name], key, value)
                self._in_state.update([(name, key)] * as_state)
        if values:
            self.changes()

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._owners, self._keys))
