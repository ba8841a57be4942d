"""Pickles torch's tensors by their memory, where torch itself would serialize a copy of it."""

from __future__ import annotations

import ctypes
import pickle
import sys
from typing import Any

TORCH_MODULES = ("torch", "torch.nn.parameter", "torch.storage")


def reduce_torch(value: Any) -> Any:
    """Reduces a value whose type is in one of TORCH_MODULES. Tensors arrive on the CPU."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        on_host = value.device.type in ("cpu", "meta")
        return NotImplemented if on_host else value.cpu().__reduce__()
    if (
        type(value) is not torch.Tensor  # A Parameter reduces to one by itself.
        or value.layout is not torch.strided
        or value.is_quantized
        or value.is_nested
        or value.is_meta
        or vars(value)
    ):
        return NotImplemented
    tensor = value.detach().resolve_conj().resolve_neg().cpu()
    # A transposed or channels-last tensor keeps its strides; one with gaps is packed.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not tensor.permute(order).is_contiguous():
        tensor = tensor.contiguous()
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    buffer = pickle.PickleBuffer(memory) if tensor.nbytes else None
    return _rebuild, (
        buffer,
        tensor.dtype,
        tuple(tensor.shape),
        tensor.stride(),
        value.requires_grad,
    )


def _rebuild(
    buffer: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    import torch

    with torch._C._DisableTorchDispatch():  # It is local, also where a mesh is active.
        if buffer is None:
            return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
        if not isinstance(buffer, memoryview):
            memory = memory.clone()  # A small one can afford to be aligned and resizable.
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        tensor.set_(memory.untyped_storage(), 0, shape, strides)
    return tensor.requires_grad_(requires_grad)
