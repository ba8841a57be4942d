"""Restores plain containers in place, since a script may hold them under other names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from roost.ft._tensors import local_part


def copied(value: Any) -> Any:
    """A tensor that is kept must not keep the whole transfer alive. One on a GPU does not."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_cpu else value
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = copied(item)
    elif isinstance(value, list):
        value[:] = map(copied, value)
    return value


def twins_on_gpu(old: Any, new: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Local tensors on a GPU, each with the one of its form that `new` has at the same place.

    Memory that `old` holds twice comes only at its first place, as it may be two things by now.
    """
    seen: set[int] = set()
    for ours, theirs in _side_by_side(old, new):
        if (local := local_part(ours)).is_cuda and local.layout == torch.strided:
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


def _identity(value: Any) -> int:
    return local_part(value).data_ptr() if isinstance(value, torch.Tensor) else id(value)


class Filler:
    """What a fresh process holds twice may have become two things since. It is filled only once."""

    def __init__(self, weights: Mapping[str, Any], new_weights: Mapping[str, Any]) -> None:
        self._sources = {_identity(old): new_weights[name] for name, old in weights.items()}
        self._kept: list[Any] = [weights]  # So that no identity is used again.

    def fill(self, old: Any, new: Any) -> Any:
        """Returns `old` with the contents of `new`, or else a copy of `new`."""
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            return tuple(map(self.fill, old, new))
        if not _can_take(old, new):
            return copied(new)
        if (source := self._sources.get(_identity(old))) is not None:
            return old if _identity(source) == _identity(new) else copied(new)
        self._sources[_identity(old)] = new
        self._kept.append(old)
        if isinstance(old, dict):
            items = [(key, self.fill(old.get(key), value)) for key, value in new.items()]
            old.clear()
            for key, value in items:
                old[key] = value
        elif isinstance(old, list):
            old[:] = [self.fill(old[i] if i < len(old) else None, x) for i, x in enumerate(new)]
        elif isinstance(old, set):
            old.clear()
            old.update(new)
        elif isinstance(old, torch.Tensor):
            old.detach().copy_(new)
        else:
            old[...] = new
        return old


def _can_take(old: Any, new: Any) -> bool:
    if any(isinstance(old, kind) and isinstance(new, kind) for kind in (dict, list, set)):
        return True
    is_array = getattr(getattr(old, "flags", None), "writeable", False)  # NumPy's.
    return (is_array or isinstance(old, torch.Tensor)) and all(
        getattr(old, key) == getattr(new, key, None) for key in ("shape", "dtype")
    )
