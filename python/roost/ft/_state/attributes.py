"""What modules hold outside their state_dicts: numbers, flags and non-persistent buffers."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch

from roost.ft._seeds import derive_seed
from roost.ft._tensors import from_builtins, is_plain, to_builtins, version_of

_NUMBERS = (bool, int, float)

AttributeKey = tuple[str, str]
"""A module's name, and the attribute's."""


class Attributes:
    """An attribute that the loop's body changes is state, like a rate of dropout that it raises.

    What a forward pass changes mostly belongs to a cache, which another process has to fill itself.
    The body may run a forward pass too, which shows as several changes of one module at once.
    Each method looks at the changes since the last call of any.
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
        self._values = list(map(dict.get, self._owners, self._keys))
        self._buffer_places = [
            (name, key)
            for name, each in modules.items()
            if isinstance(each._buffers, dict)  # A scripted module has none.
            for key in each._non_persistent_buffers_set
        ]
        self._versions = self._read_versions()
        self._others = {name: self.others_of(name) for name in modules}
        self._of_forward: set[AttributeKey] = set()
        self._in_state: set[AttributeKey] = set()
        self._modes: int | None = None
        self.buffers: dict[AttributeKey, Any] = {}
        """The non-persistent buffers that are state, as bytes, since donors may differ in them."""

    def others_of(self, name: str) -> dict[str, object]:
        """Tells whether that module's other attributes change, without keeping them alive."""
        return {
            key: (id(each), len(each) if _may_be_cache(each) else 0)
            for key, each in vars(self._modules[name]).items()
            if type(each) not in _NUMBERS
        }

    def ignore_changes(self) -> None:
        self._look()

    def changes_of_forward(self, in_full: bool = False) -> dict[AttributeKey, Any]:
        """Notes that the changes are a forward pass's. Returns the old values of the numbers."""
        numbers, buffers = self._look()
        self._of_forward.update(numbers, buffers)
        for name in self._modules if in_full else ():
            self._of_forward |= self._other_changes(name)
        return numbers

    def keep_changes(self) -> None:
        """Makes the changes a part of the state, unless they look like a cache's."""
        numbers, buffers = self._look()
        self._in_state.update(place for place in numbers if place[1] == "training")
        rates = {place for place, old in numbers.items() if type(old) is float}  # No cache's keys.
        self._in_state |= rates - self._of_forward
        counting = {name for name, key in numbers.keys() - rates if key != "training"}
        caching = {name for name, _ in buffers}
        caches = {n for n in counting | caching if self._other_changes(n) - self._of_forward}
        caches |= counting & caching
        for name, key in {*numbers, *buffers} - self._of_forward:
            if name in caches:
                continue
            if (name, key) in numbers:
                self._in_state.add((name, key))
            elif (buffer := self._modules[name]._buffers.get(key)) is not None and is_plain(buffer):
                self.buffers[name, key] = to_builtins(buffer)

    def modes(self) -> int:
        """A digest of which modules were in eval mode at the last look."""
        if self._modes is None:
            pairs = zip(self._places, self._values, strict=True)
            names = (name for (name, key), value in pairs if key == "training" and not value)
            self._modes = derive_seed(*sorted(names))
        return self._modes

    def values_of(self, places: Collection[AttributeKey]) -> dict[AttributeKey, Any]:
        return {(name, key): getattr(self._modules[name], key) for name, key in sorted(places)}

    def state(self) -> dict[AttributeKey, Any]:
        return self.values_of(self._in_state)

    def assign(self, values: Mapping[AttributeKey, Any], as_state: bool = True) -> None:
        for (name, key), value in values.items():
            if name in self._modules:
                setattr(self._modules[name], key, value)
                self._in_state.update([(name, key)] * as_state)
        if values:
            self._look()

    def restore_buffers(self, buffers: Mapping[AttributeKey, Any], gpu: torch.device) -> None:
        self.buffers = {place: each for place, each in buffers.items() if place[0] in self._modules}
        for (name, key), each in self.buffers.items():
            table, new = self._modules[name]._buffers, from_builtins(each, gpu)
            if (old := table.get(key)) is not None and old.shape == new.shape:
                old.detach().copy_(new)
            else:
                table[key] = new

    def _look(self) -> tuple[dict[AttributeKey, Any], list[AttributeKey]]:
        before, self._values = self._values, list(map(dict.get, self._owners, self._keys))
        versions, self._versions = self._versions, self._read_versions()
        numbers = {}
        if not all(map(operator.is_, before, self._values)):
            self._modes = None
            numbers = {
                place: old
                for place, old, new in zip(self._places, before, self._values, strict=True)
                if type(old) in _NUMBERS and type(new) in _NUMBERS and old != new
            }
        triples = zip(self._buffer_places, versions, self._versions, strict=True)
        return numbers, [place for place, old, new in triples if old != new]

    def _read_versions(self) -> list[tuple[int, int]]:
        buffers = (self._modules[name]._buffers.get(key) for name, key in self._buffer_places)
        return [(id(each), version_of(each)) for each in buffers]

    def _other_changes(self, name: str) -> set[AttributeKey]:
        before, self._others[name] = self._others[name], self.others_of(name)
        return {(name, key) for key, _ in before.items() ^ self._others[name].items()}


def _may_be_cache(value: Any) -> bool:
    """A list of numbers is more likely a history than a cache."""
    if type(value) is list:
        return bool(value) and type(value[-1]) not in _NUMBERS
    return type(value) is dict
