"""What the controller knows of a tensor, and the fake tensors from which it learns that."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode


class TensorMeta(NamedTuple):
    """All that describes a tensor, apart from its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMeta:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(
                "a distributed tensor is dense, and this would be sparse, nested or quantized; "
                "keep such tensors within a `remote` function or an actor"
            )
        sizes = tuple(tensor.shape), tensor.stride()
        bits = tensor.is_conj(), tensor.is_neg()
        return cls(*sizes, tensor.dtype, tensor.device, int(tensor.storage_offset()), *bits)

    @classmethod
    def dense(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> TensorMeta:
        strides = [1] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
        return cls(tuple(shape), tuple(strides), dtype, device)

    def span(self) -> int:
        """Gives the least number of elements that its storage has."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (0 if 0 in self.shape else last + 1)


class Spec:
    """An interned TensorMeta with the size of its storage, which is cheap to compare and hash."""

    __slots__ = ("__weakref__", "meta", "storage_bytes")
    meta: TensorMeta
    storage_bytes: int


_specs: weakref.WeakValueDictionary[tuple[TensorMeta, int], Spec] = weakref.WeakValueDictionary()


def spec_from(meta: TensorMeta, storage_bytes: int = 0) -> Spec:
    key = meta, max(storage_bytes, meta.span() * meta.dtype.itemsize)
    if (spec := _specs.get(key)) is None:
        spec = Spec()
        spec.meta, spec.storage_bytes = key
        _specs[key] = spec
    return spec


def spec_of(fake: torch.Tensor) -> Spec:
    return spec_from(TensorMeta.of(fake), fake.untyped_storage().nbytes())


def fake_of(spec: Spec) -> torch.Tensor:
    """Makes a fake tensor. It must be called within `fake_mode`."""
    shape, strides, dtype, device, offset, is_conj, is_neg = spec.meta
    storage = torch.empty(-(-spec.storage_bytes // dtype.itemsize), dtype=dtype, device=device)
    fake = storage.as_strided(shape, strides, offset)
    fake = fake.conj() if is_conj else fake
    return torch._neg_view(fake) if is_neg else fake


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return storage_of(one) == storage_of(other)


_mode_lock = threading.RLock()
_mode: FakeTensorMode | None = None


@contextlib.contextmanager
def fake_mode(operation: object) -> Iterator[None]:
    """Within this, torch computes only shapes. Where it cannot, the error says what to do."""
    from torch._subclasses import fake_tensor
    from torch.utils._python_dispatch import _disable_current_modes

    global _mode
    log = logging.getLogger(fake_tensor.__name__)  # It logs each error before it raises it.
    with _mode_lock, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        if _mode is None:
            _mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
            _mode.cache_enabled = False  # It has no bound.
        was_disabled, log.disabled = log.disabled, True
        try:
            with _mode:
                yield
        except fake_tensor.DataDependentOutputException:
            raise RuntimeError(needs_values(operation)) from None
        except fake_tensor.DynamicOutputShapeException:
            raise RuntimeError(
                f"the shape of the result of {operation} depends on the data, which the controller "
                "does not have. Keep the shape fixed, with torch.where or a mask; or do the work "
                "in a `roost.remote` function whose result has a fixed shape; or get the values "
                "with `roost.inspect`"
            ) from None
        except fake_tensor.UnsupportedOperatorException:
            raise RuntimeError(
                f"torch cannot tell the shape of the result of {operation}; call it through "
                "`roost.remote`"
            ) from None
        finally:
            log.disabled = was_disabled


def needs_values(operation: object) -> str:
    return (
        f"{operation} needs the values of a distributed tensor, which are on the workers and may "
        "differ between them. Get one rank's with `roost.inspect(tensor)`, or decide within a "
        "`roost.remote` function"
    )
