"""Orders the core's work on a GPU against torch's. On the CPU there is nothing to order."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from roost import _core

CPU = torch.device("cpu")


def is_usable(device: torch.device) -> bool:
    """Torch calls AMD's GPUs "cuda" too."""
    return device.type in ("cpu", "cuda")


def gpu_of(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def stream_of(device: torch.device) -> int:
    """Returns this thread's stream. A hook runs in that of its forward pass, or in FSDP2's."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


def keep_for_stream(tensors: Sequence[torch.Tensor]) -> None:
    """Once they are freed, torch would give their memory at once to the stream that made them."""
    if tensors[0].is_cuda:
        stream = torch.cuda.current_stream(tensors[0].device)
        for tensor in tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                part.record_stream(stream)


def for_core(tensor: torch.Tensor) -> object:
    """A tensor itself can be exported only by a thread whose current GPU it is on."""
    return tensor if tensor.is_cpu else to_dlpack(tensor)


def synchronized(tensors: Sequence[torch.Tensor]) -> list[object]:
    """Prepares tensors for one call of the core that reads them without a stream."""
    for device in {tensor.device for tensor in tensors} - {CPU}:
        torch.cuda.current_stream(device).synchronize()
    return [for_core(tensor) for tensor in tensors]


def divide(vector: torch.Tensor, divisor: float) -> bool:
    """Divides in place. Returns False if a quotient is not finite."""
    if vector.is_cpu and vector.dtype == torch.float32:
        return _core.divide(vector.view(torch.uint8), divisor)
    if vector.numel() == 0:
        return True
    # In this order the host goes on while the GPU divides.
    is_finite = bool(torch.stack(torch.aminmax(vector)).div_(divisor).isfinite().all())
    vector.div_(divisor)
    return is_finite
