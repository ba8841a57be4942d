"""Snapshots of a replica's model and registered state, from which a peer heals."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

# Tensors up to this size are copied, so counters may change anywhere in the loop.
_COPY_LIMIT_BYTES = 4096

# Which part holds a tensor, and its type, shape and strides.
_Reference = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]


class _Pickler(pickle.Pickler):
    """Leaves tensors out of the pickle, as parts that are read from where they lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self._known: dict[tuple[Any, ...], int] = {}

    def persistent_id(self, value: object) -> _Reference | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        # Tied weights appear under two names and travel once.
        identity = (value.data_ptr(), value.dtype, value.shape, value.stride())
        if identity not in self._known:
            self._known[identity] = len(self.tensors)
            self.tensors.append(value.detach())
        return self._known[identity], value.dtype, tuple(value.shape), _dense_strides(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        pickled = bytearray(parts[-1].nbytes)
        torch.frombuffer(pickled, dtype=torch.uint8).copy_(parts[-1])
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, reference: _Reference) -> torch.Tensor:
        index, dtype, shape, strides = reference
        if self._parts[index].numel() == 0:
            return torch.empty(shape, dtype=dtype)
        return self._parts[index].view(dtype).as_strided(shape, strides)


class Snapshot:
    """The state at the start of a step. It aliases large tensors, so taking one is cheap."""

    def __init__(self, model: torch.nn.Module, state: Mapping[str, Any]) -> None:
        contents = {name: _contents_of(value) for name, value in state.items()}
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump((model.state_dict(), contents))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"the replica's state must be picklable to heal a peer: {error}"
            ) from error
        self._pickled = file.getvalue()
        self._tensors = [t.clone() if t.nbytes <= _COPY_LIMIT_BYTES else t for t in pickler.tensors]
        self._versions = [tensor._version for tensor in self._tensors]
        self._buffers = {name: (b, b._version) for name, b in model.named_buffers()}

    def parts(self) -> list[torch.Tensor]:
        flat = [_as_bytes(tensor) for tensor in self._tensors]
        return [*flat, torch.frombuffer(bytearray(self._pickled), dtype=torch.uint8)]

    def check_unchanged(self) -> None:
        """Call before the step commits, so that a mistake shows at once and not at a fault."""
        changed = {name: b for name, (b, version) in self._buffers.items() if b._version != version}
        if changed:
            warnings.warn(
                f"the forward pass changes the buffer {next(iter(changed))}, so its final value "
                "will depend on faults and on the number of replicas",
                stacklevel=1,
            )
        excused = {buffer.data_ptr() for buffer in changed.values()}
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if tensor._version != version and tensor.data_ptr() not in excused:
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} in the model or its state changed "
                    "before the step was committed; change state only after the loop over "
                    "step.shares()"
                )


def check_registered(state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        if not (isinstance(value, dict) or _has_state_dict(value)):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}; give a dict, or an object with "
                "state_dict and load_state_dict"
            )


def restore(
    model: torch.nn.Module, state: Mapping[str, Any], parts: Sequence[torch.Tensor]
) -> None:
    weights, contents = _Unpickler(parts).load()
    model.load_state_dict(weights)
    for name, target in state.items():
        if _has_state_dict(target):
            target.load_state_dict(contents[name])
        else:
            _into(target, contents[name])


def _has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _contents_of(value: Any) -> Any:
    return value.state_dict() if _has_state_dict(value) else dict(value)


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, such as channels-last, unless it has gaps or overlaps."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    if (strides := _dense_strides(tensor)) != tensor.stride():
        tensor = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _into(old: Any, new: Any) -> Any:
    """Fills containers and arrays in place, since the script may hold them under other names."""
    if isinstance(old, dict) and isinstance(new, dict):
        items = [(key, _into(old.get(key), value)) for key, value in new.items()]
        old.clear()
        for key, value in items:
            old[key] = value
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [_into(old[i] if i < len(old) else None, item) for i, item in enumerate(new)]
    elif isinstance(old, set) and isinstance(new, set):
        old.clear()
        old.update(new)
    elif type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(map(_into, old, new))
    elif not all(getattr(old, key, 0) == getattr(new, key, 1) for key in ("shape", "dtype")):
        return new
    elif isinstance(old, torch.Tensor):
        old.detach().copy_(new)
    elif getattr(getattr(old, "flags", None), "writeable", False):  # A NumPy array.
        old[...] = new
    else:
        return new
    return old
