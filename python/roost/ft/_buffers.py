"""Takes back what a share did to the model's buffers, so that all replicas can do the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from roost.ft._tensors import as_bytes, dense_strides, to_bytearray

MAX_BUFFER_BYTES = 64 << 10

Changes = dict[int, bytearray]


class Held(NamedTuple):
    """A buffer, and the memory that it had when it was found."""

    place: int
    tensor: torch.Tensor
    data: torch.Tensor
    view: torch.Tensor

    def is_still(self, buffer: torch.Tensor) -> bool:
        is_there = buffer is self.tensor and buffer.data_ptr() == self.data.data_ptr()
        return is_there and buffer.nbytes == self.data.nbytes


class Reading(NamedTuple):
    buffers: list[Held]
    contents: torch.Tensor

    def split(self, contents: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(contents, [each.view.nbytes for each in self.buffers])


class SmallBuffers:
    """Compares them by value, since batch norm's kernels leave a tensor's version as it is.

    Large buffers are mostly constants, and those outside the `state_dict` are caches.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name in module._buffers.keys()  # noqa: SIM118 - a scripted module has no dict.
            if name not in module._non_persistent_buffers_set
        ]
        self._held: dict[int, Held] = {}  # Making the views would cost more than all else.

    def addresses(self) -> set[int]:
        return {each.view.data_ptr() for each in self._find()}

    def read(self) -> Reading | None:
        buffers = self._find()
        return Reading(buffers, _joined([each.view for each in buffers])) if buffers else None

    def changes_since(self, before: Reading | None) -> Changes:
        if before is None:
            return {}
        old = before.split(before.contents)
        now = _joined(list(map(self._bytes_or, before.buffers, old)))
        parts = before.split(before.contents.cpu()), before.split(now.cpu())
        return {
            each.place: to_bytearray(new)
            for each, old, new in zip(before.buffers, *parts, strict=True)
            if not torch.equal(old, new)
        }

    def go_back_to(self, before: Reading | None) -> None:
        if before is None:
            return
        pairs = zip(before.buffers, before.split(before.contents), strict=True)
        if copies := [(each.view, part) for each, part in pairs if self._put_back(each)]:
            targets, sources = zip(*copies, strict=True)
            torch._foreach_copy_(targets, sources)

    def apply(self, changes: Changes) -> None:
        for each in self._find() if changes else ():
            if len(changes.get(each.place, b"")) == each.view.nbytes:
                each.view.copy_(torch.frombuffer(changes[each.place], dtype=torch.uint8))

    def _find(self) -> list[Held]:
        known, self._held = self._held, {}
        for place, (module, name) in enumerate(self._places):
            buffer = _buffer_of(module, name)
            if type(buffer) is not torch.Tensor or buffer.layout != torch.strided:
                continue
            if place in known and known[place].is_still(buffer):
                self._held[place] = known[place]
            elif _is_small_and_dense(buffer):
                self._held[place] = Held(place, buffer, buffer.data, as_bytes(buffer.data))
        return list(self._held.values())

    def _in_place_of(self, held: Held) -> torch.Tensor | None:
        """None if the share has changed its form. Such a buffer is left alone."""
        module, name = self._places[held.place]
        now = _buffer_of(module, name)
        is_alike = now is not None and (now.shape, now.dtype) == (held.data.shape, held.data.dtype)
        return now if is_alike else None

    def _bytes_or(self, held: Held, otherwise: torch.Tensor) -> torch.Tensor:
        if (now := self._in_place_of(held)) is None:
            return otherwise
        if held.is_still(now):
            return held.view
        return as_bytes(torch.empty_like(held.data).copy_(now.detach()))

    def _put_back(self, held: Held) -> bool:
        """Memory that has taken a buffer's place must not be written: it may be the batch's."""
        if (now := self._in_place_of(held)) is not None and not held.is_still(now):
            module, name = self._places[held.place]
            held.tensor.data, module._buffers[name] = held.data, held.tensor
        return now is not None


def _buffer_of(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


def _is_small_and_dense(buffer: torch.Tensor) -> bool:
    is_plain = not (buffer.is_quantized or buffer.is_meta)
    fits = 0 < buffer.nbytes <= MAX_BUFFER_BYTES
    return is_plain and fits and dense_strides(buffer) == buffer.stride()


def _joined(views: Sequence[torch.Tensor]) -> torch.Tensor:
    device = views[0].device
    return torch.cat([view if view.device == device else view.to(device) for view in views])
