"""Looks at tensors of any kind as this rank's part of them, and as bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost import _core
from roost.ft._devices import settled

_SAMPLES = 16


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, without importing their slow module."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def distribute(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
    )


def shaped_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    if not is_distributed(parameter):
        return local
    whole: torch.Tensor = distribute(
        local, parameter.device_mesh, parameter.placements, parameter.shape, parameter.stride()
    )
    return whole


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, such as channels-last, unless it has gaps or overlaps."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as they lie in memory. A copy only if there are gaps or overlaps."""
    if (strides := dense_strides(tensor)) != tensor.stride():
        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return tensor.as_strided([tensor.numel()], [1])


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor).view(torch.uint8)


def to_bytearray(raw: torch.Tensor) -> bytearray:
    """A copy of a tensor of bytes that is not empty."""
    copy = bytearray(raw.numel())
    torch.frombuffer(copy, dtype=torch.uint8).copy_(raw)
    return copy


def as_floats(vector: Any) -> torch.Tensor:
    raw = from_dlpack(vector)
    return raw.view(torch.float32) if raw.numel() else raw.new_empty(0, dtype=torch.float32)


def full_digest(tensors: Iterable[torch.Tensor]) -> int:
    parts = [as_bytes(local_part(tensor)) for tensor in tensors]
    return _core.checksum(settled(parts))


def sampled_digest(tensors: Iterable[torch.Tensor]) -> int:
    """Of a few elements of each. A wrong update changes nearly all, so this finds it."""
    flats = [flat(local_part(tensor)) for tensor in tensors]
    return full_digest([torch.cat([each[:: len(each) // _SAMPLES + 1] for each in flats])])
