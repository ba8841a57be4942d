"""Finds where the bytes of a tensor or a buffer lie."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

from roost import _core


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    writable: bool
    holder: object
    """The object that keeps the memory alive."""
    gpu: int | None = None

    def span(self, size: int) -> tuple[int | None, int, int]:
        """Names its first bytes, as the runtime takes them."""
        return self.gpu, self.address, size

    def synchronize(self) -> None:
        """Waits for the work that the calling thread has given that GPU."""
        if self.gpu is not None:
            sys.modules["torch"].cuda.current_stream(self.gpu).synchronize()


def memory_of(data: Any) -> Memory:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        return _of_tensor(torch, data)
    try:
        view = memoryview(data)  # While this lives, a bytearray cannot be resized.
    except TypeError:
        raise TypeError(f"give a tensor or a memoryview, not a {type(data).__name__}") from None
    if view.ndim != 1 or not view.c_contiguous:
        raise ValueError(_not_flat("memoryview", view.shape, view.strides))
    if "O" in view.format:
        raise ValueError("the memory holds Python objects, which mean nothing to another process")
    return Memory(_core.address_of(view), view.nbytes, not view.readonly, view)


def forbid_resizing(memory: Memory) -> None:
    """Resizing a tensor frees its memory. Torch refuses that once NumPy has seen the tensor."""
    if memory.gpu is None and not isinstance(memory.holder, memoryview):
        torch = sys.modules["torch"]
        with contextlib.suppress(RuntimeError):  # There is no NumPy.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.holder).numpy()


def _of_tensor(torch: Any, tensor: Any) -> Memory:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensor is on {tensor.device}, not on the CPU or a GPU")
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_plain or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor's values are not plainly in memory; give a dense, local one")
    if tensor.dim() != 1 or not tensor.is_contiguous():
        raise ValueError(_not_flat("tensor", tensor.shape, tensor.stride()))
    storage = tensor.untyped_storage()
    if tensor.storage_offset() * tensor.element_size() + tensor.nbytes > storage.nbytes():
        raise ValueError("the tensor's memory has been freed")
    return Memory(
        tensor.data_ptr(),
        tensor.nbytes,
        True,
        storage,
        tensor.device.index if tensor.is_cuda else None,
    )


def _not_flat(kind: str, shape: Any, strides: Any) -> str:
    return (
        f"the {kind} must be 1-D and contiguous, and has the shape {tuple(shape)} with the strides "
        f"{tuple(strides)}; for a contiguous tensor, give tensor.view(-1)"
    )
