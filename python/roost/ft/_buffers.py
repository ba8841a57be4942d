"""Takes back what a share did to the model's buffers, so that all replicas can do the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from roost.ft._tensors import as_bytes

MAX_BUFFER_BYTES = 64 << 10

Changes = dict[int, bytearray]


class Reading(NamedTuple):
    sizes: dict[int, int]
    contents: torch.Tensor

    def parts(self) -> dict[int, torch.Tensor]:
        parts = torch.split(self.contents, list(self.sizes.values()))
        return dict(zip(self.sizes, parts, strict=True))


class SmallBuffers:
    """Compares them by value, since batch norm's kernels leave a tensor's version as it is.

    Large buffers are mostly constants, and those outside the `state_dict` are caches.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]

    def addresses(self) -> set[int]:
        return {view.data_ptr() for view in self._views().values()}

    def read(self) -> Reading | None:
        if not (views := self._views()):
            return None
        device = next(iter(views.values())).device
        contents = torch.cat([view.to(device) for view in views.values()])
        return Reading({index: len(view) for index, view in views.items()}, contents)

    def changes_since(self, before: Reading | None) -> Changes:
        if before is None or (now := self.read()) is None:
            return {}
        old, new = (each._replace(contents=each.contents.cpu()).parts() for each in (before, now))
        return {
            index: _to_bytes(part)
            for index, part in new.items()
            if len(part) == before.sizes.get(index) and not torch.equal(part, old[index])
        }

    def go_back_to(self, before: Reading | None) -> None:
        if before is not None:
            self._write(before.parts())

    def apply(self, changes: Changes) -> None:
        if changes:
            self._write({i: torch.frombuffer(v, dtype=torch.uint8) for i, v in changes.items()})

    def _write(self, parts: Mapping[int, torch.Tensor]) -> None:
        for index, view in self._views().items():
            if index in parts and len(parts[index]) == len(view):
                view.copy_(parts[index])

    def _views(self) -> dict[int, torch.Tensor]:
        """Anew each time, since a forward pass may put another tensor in a buffer's place."""
        return {
            index: as_bytes(buffer.data)
            for index, (module, name) in enumerate(self._places)
            if type(buffer := module._buffers.get(name)) is torch.Tensor
            and buffer.layout == torch.strided
            and buffer.is_contiguous()
            and not (buffer.is_quantized or buffer.is_meta)
            and 0 < buffer.nbytes <= MAX_BUFFER_BYTES
        }


def _to_bytes(part: torch.Tensor) -> bytearray:
    copy = bytearray(len(part))
    torch.frombuffer(copy, dtype=torch.uint8).copy_(part)
    return copy
