"""Describes small tensors and NumPy arrays, so that their bytes can travel beside a pickle.

Pickling one would take many times as long as copying it. Neither library is imported before it is
needed.
"""

from __future__ import annotations

import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

MAX_BYTES = (64 << 10) - 1
_KEPT_FORMS = 256


def form_of(value: Any) -> bytes | None:
    """Gives all that there is to it beside its memory, or None if it is no such array."""
    kind = type(value)
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        is_dense = value.is_cpu and value.layout is sys.modules["torch"].strided
        if is_dense and not (value.is_nested or value.is_quantized or vars(value)):
            is_whole = value.is_contiguous() and not (value.is_conj() or value.is_neg())
            if is_whole and value.nbytes <= MAX_BYTES and value.data_ptr():
                layout = value.shape, value.stride()
                return _encoded("torch", value.dtype, *layout, value.requires_grad)
    elif kind.__name__ == "ndarray" and kind.__module__ == "numpy":
        dtype = value.dtype
        is_numeric = dtype.isbuiltin == 1 and dtype.kind in "biufc"
        if is_numeric and value.flags.carray and value.nbytes <= MAX_BYTES:
            return _encoded("numpy", dtype.char, value.shape, None, False)
    return None


@functools.lru_cache(_KEPT_FORMS)
def _encoded(library: str, dtype: object, shape: Any, strides: Any, requires_grad: bool) -> bytes:
    name = str(dtype).removeprefix("torch.")
    return pickle.dumps((library, name, tuple(shape), strides, requires_grad))


@functools.lru_cache(_KEPT_FORMS)
def maker_of(form: bytes) -> Callable[[], Any]:
    """Gives a function that makes an uninitialised array of that form."""
    name, dtype, shape, strides, requires_grad = pickle.loads(form)
    library = importlib.import_module(name)
    if name == "numpy":
        return functools.partial(library.empty, shape, library.dtype(dtype))
    # A tensor is local, also where a mesh is active.
    count_modes, without_modes = (
        library._C._len_torch_dispatch_stack,
        library._C._DisableTorchDispatch,
    )
    with without_modes():
        model, empty_like = (
            library.empty_strided(shape, strides, dtype=getattr(library, dtype), device="cpu"),
            library.empty_like,
        )

    def make() -> Any:
        if not (requires_grad or count_modes()):
            return empty_like(model)
        with without_modes():
            return empty_like(model).requires_grad_(requires_grad)

    return make
