"""Restores containers and objects in place, since a script may hold them under other names."""

from __future__ import annotations

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from roost.ft._tensors import is_plain, local_part

_CONTAINERS = (dict, list, set, collections.deque)
_HEAP_TYPE = 1 << 9
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_ITEMS = 10_000


def twins_on_gpu(old: Any, new: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Local tensors on a GPU, each with the one of its form that `new` has at the same place.

    Memory that `old` holds twice comes only at its first place, as it may be two things by now.
    """
    seen: set[int] = set()
    for ours, theirs in _side_by_side(old, new):
        if ours.is_cuda and _is_plain_here(ours):
            local = local_part(ours)
            is_first = (storage := local.untyped_storage().data_ptr()) not in seen
            seen.add(storage)
            if is_first and _can_take(local, theirs) and local.stride() == theirs.stride():
                yield local, theirs


def _side_by_side(old: Any, new: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    if isinstance(old, torch.Tensor):
        yield old, new
    elif isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from _side_by_side(value, new.get(key))
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple):
        for pair in zip(old, new, strict=False):
            yield from _side_by_side(*pair)


def _is_plain_here(value: Any) -> bool:
    return torch.is_tensor(value) and is_plain(getattr(value, "_local_tensor", value))


def _identity(value: Any) -> int:
    return local_part(value).data_ptr() if _is_plain_here(value) else id(value)


class DictEntries:
    """The mutable objects that the state's dicts held when the Replica was made.

    An entry that holds another object by now must not be restored in place: the script may still
    use the first, for example as one of a list of settings.
    """

    def __init__(self, dicts: Mapping[str, Any], is_whole: Callable[[Any], bool]) -> None:
        self._is_whole = is_whole
        self._places: dict[str, tuple[Any, Any, Any]] = {}
        self.leaves: dict[str, Any] = {}
        """The tensors and the objects with a state_dict among them, by their labels."""
        for label, each in dicts.items():
            self._search(each, label, _MAX_SEARCH_DEPTH)

    def replaced(self) -> list[str]:
        def holds(container: Any, key: Any, value: Any) -> bool:
            is_there = key in container if isinstance(container, dict) else key < len(container)
            return is_there and container[key] is value

        return [label for label, place in self._places.items() if not holds(*place)]

    def ids(self, labels: Iterable[str] | None = None) -> set[int]:
        labels = self._places if labels is None else labels
        return {id(self._places[label][2]) for label in labels if label in self._places}

    def _search(self, container: Any, label: str, depth: int) -> None:
        if not depth or len(container) > _MAX_SEARCHED_ITEMS:
            return
        for key, each in container.items() if isinstance(container, dict) else enumerate(container):
            if type(key) not in (int, str) or isinstance(each, int | float | str | None):
                continue
            self._places[inner := f"{label}[{key!r}]"] = (container, key, each)
            if self._is_whole(each) or torch.is_tensor(each):
                self.leaves[inner] = each
            elif isinstance(each, dict | list | tuple):
                self._search(each, inner, depth - 1)
            elif _is_record(each):
                self._search(vars(each), inner, depth - 1)


class InPlaceLoader:
    """Fills each object only once.

    An object that a fresh process holds in two places may have become two objects in the job.
    """

    def __init__(
        self,
        weights: Mapping[str, Any],
        new_weights: Mapping[str, Any],
        own: Mapping[str, Any],
        places: DictEntries,
        replaced: Iterable[str] | None,
    ) -> None:
        """`own` has objects that are restored in another way. `replaced` is None if unknown."""
        self._sources = {_identity(each): each for each in own.values()}
        self._sources |= {_identity(v): new_weights.get(name, v) for name, v in weights.items()}
        self._kept: list[Any] = [weights]  # So that no identity is used again.
        self._own = set(map(id, own.values()))
        self._replaced = places.ids(replaced or ())
        self._records = set() if replaced is None else places.ids()

    def fill(self, old: Any, new: Any) -> Any:
        """Returns `old` with the contents of `new`, or else `new`."""
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            return tuple(map(self.fill, old, new))
        is_record = id(old) in self._records and type(old) is type(new) and _is_record(old)
        if id(new) in self._own or id(old) in self._replaced:
            return new
        if not (is_record or _can_take(old, new)):
            return new
        if (source := self._sources.get(_identity(old))) is not None:
            return old if _identity(source) == _identity(new) else new
        self._sources[_identity(old)] = new
        self._kept.append(old)
        if isinstance(old, dict):
            items = [(key, self.fill(old.get(key), value)) for key, value in new.items()]
            old.clear()
            for key, value in items:
                old[key] = value
        elif isinstance(old, list):
            old[:] = [self.fill(old[i] if i < len(old) else None, x) for i, x in enumerate(new)]
        elif isinstance(old, set | collections.deque):
            old.clear()
            old.update(new) if isinstance(old, set) else old.extend(new)
        elif isinstance(old, torch.Tensor):
            old.detach().copy_(new)
        elif _is_array(old):
            old[...] = new
        elif isinstance(old, torch.Generator):
            old.set_state(new.get_state())
        elif isinstance(old, random.Random):
            old.setstate(new.getstate())
        elif hasattr(old, "bit_generator"):
            old.bit_generator.state = new.bit_generator.state
        elif type(old).__name__ == "RandomState":
            old.set_state(new.get_state(legacy=False))
        else:
            self.fill(vars(old), vars(new))
        return old


def _is_array(value: Any) -> bool:
    """Whether it is a NumPy array, without importing NumPy."""
    return hasattr(value, "__array_interface__") and getattr(value, "base", value) is not value


def _can_take(old: Any, new: Any) -> bool:
    if any(isinstance(old, kind) and isinstance(new, kind) for kind in _CONTAINERS):
        return True
    if torch.is_tensor(old) or _is_array(old):
        is_writable = _is_plain_here(old) if torch.is_tensor(old) else old.flags.writeable
        is_alike = all(getattr(old, key) == getattr(new, key, None) for key in ("shape", "dtype"))
        return is_writable and is_alike and torch.is_tensor(old) == _is_plain_here(new)
    return type(old) is type(new) and _is_generator(old)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    is_numpys = kind.__module__.startswith("numpy.") and kind.__name__ in (
        "Generator",
        "RandomState",
    )
    return is_numpys or isinstance(value, torch.Generator | random.Random)


def _is_record(value: Any) -> bool:
    """Whether it can change, and pickle keeps nothing of it but its attributes."""
    if isinstance(value, SimpleNamespace):
        return True
    kind: Any = type(value)
    if not hasattr(value, "__dict__") or kind.__setattr__ is not object.__setattr__:
        return False
    if hasattr(kind, "__setstate__") or hasattr(kind, "__slots__") or callable(value):
        return False
    is_native = any(not each.__flags__ & _HEAP_TYPE for each in kind.__mro__[:-1])
    reduces = (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
    return not (is_native or reduces)
