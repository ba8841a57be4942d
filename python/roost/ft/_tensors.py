"""Looks at tensors of any kind as this rank's part of them, and as bytes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost import _core
from roost.ft._devices import synchronized

_SAMPLES = 16
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_REAL_TYPES = {
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.uint8,
}
_kind_of = operator.attrgetter("__class__", "layout", "dtype", "is_cpu")


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, without importing their slow module."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def local_parts(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Unlike `local_part`, it does not detach them, which would take most of the time."""
    if set(map(type, tensors)).issubset(_PLAIN_TYPES):
        return tensors
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is all there is to it."""
    is_odd = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not is_odd


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its contents in other tensors."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and tensor.data_ptr() == 0


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's part of one of any kind."""
    if is_plain(tensor):
        return [tensor.detach()]
    if is_distributed(tensor):
        return plain_parts(tensor._local_tensor)
    if is_wrapper(tensor):
        inner = (value for _, value in sorted(vars(tensor).items()) if torch.is_tensor(value))
        return [part for each in inner for part in plain_parts(each)]
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout != torch.strided:
        listed = tensor.detach().to_sparse_coo().coalesce()
        return [listed.indices(), listed.values()]
    return [tensor.as_subclass(torch.Tensor).detach()]


# Older versions of torch give a gradient its parameter's type.
type_of_gradient = operator.attrgetter(
    "grad_dtype" if hasattr(torch.Tensor, "grad_dtype") else "dtype"
)


def for_each(
    operation: Callable[[list[Any], list[Any]], None],
    targets: Sequence[torch.Tensor],
    sources: Sequence[torch.Tensor],
) -> None:
    """On a GPU some versions of `_foreach_copy_` take all tensors to be of the first one's type."""
    by_types: dict[object, tuple[list[Any], list[Any]]] = {}
    for target, source in zip(targets, sources, strict=True):
        some_targets, some_sources = by_types.setdefault((target.dtype, source.dtype), ([], []))
        some_targets.append(target)
        some_sources.append(source)
    for some_targets, some_sources in by_types.values():
        operation(some_targets, some_sources)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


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
    """Returns its own strides, such as channels-last, unless it has gaps or overlaps."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as they lie in memory. A copy only if there are gaps or overlaps."""
    if (strides := dense_strides(tensor)) != tensor.stride():
        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return tensor.as_strided([tensor.numel()], [1])


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor.resolve_conj().resolve_neg()).view(torch.uint8)


def to_bytearray(raw: torch.Tensor) -> bytearray:
    """A copy of a tensor of bytes."""
    if copy := bytearray(raw.numel()):
        torch.frombuffer(copy, dtype=torch.uint8).copy_(raw)
    return copy


def to_builtins(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A copy that lies inside a pickle, unlike a snapshot's tensors."""
    form = tensor.dtype, tuple(tensor.shape), dense_strides(tensor), tensor.is_cuda
    return *form, to_bytearray(as_bytes(tensor.detach()))


def from_builtins(copy: tuple[Any, ...], gpu: torch.device) -> torch.Tensor:
    dtype, shape, strides, is_on_gpu, raw = copy
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if raw:
        as_bytes(tensor).copy_(torch.frombuffer(raw, dtype=torch.uint8))
    return tensor.to(gpu) if is_on_gpu else tensor


def version_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def as_floats(vector: Any) -> torch.Tensor:
    raw = from_dlpack(vector)
    return raw.view(torch.float32) if raw.numel() else raw.new_empty(0, dtype=torch.float32)


def _places_of(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]] | None:
    """Their addresses and sizes, if each is nothing but contiguous memory of the host."""
    if not all(type(each) in _PLAIN_TYPES and each.is_cpu and _is_simple(each) for each in tensors):
        return None
    return [each.data_ptr() for each in tensors], [each.nbytes for each in tensors]


def _is_simple(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()
    return is_dense and tensor.dtype in _REAL_TYPES and not tensor.is_neg()


def full_digest(tensors: Iterable[torch.Tensor]) -> int:
    tensors = list(tensors)
    if (places := _places_of(local_parts(tensors))) is not None:
        return _core.checksum_at(*places)
    parts = [as_bytes(part) for tensor in tensors for part in plain_parts(tensor)]
    return _core.checksum(synchronized(parts))


def sampled_digest(tensors: Sequence[torch.Tensor]) -> Callable[[], int]:
    """Hashes a few elements of each. A wrong update changes nearly all, so this finds it.

    They are taken now. On a GPU only a call of the result waits for them.
    """
    samples = joined_samples(tensors)
    return lambda: full_digest([samples])


def joined_samples(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The `sample_of` each of their parts, in one new tensor."""
    parts = local_parts(tensors)
    kinds = set(map(_kind_of, parts))
    if not all(kind in _PLAIN_TYPES and layout is torch.strided for kind, layout, _, _ in kinds):
        parts = [part for tensor in tensors for part in plain_parts(tensor)]
    elif {kind[2:] for kind in kinds} == {(dtype := parts[0].dtype, True)}:
        dense = [part if part.is_contiguous() else flat(part.detach()) for part in parts]
        addresses, sizes = [each.data_ptr() for each in dense], [each.nbytes for each in dense]
        if samples := _core.sample(addresses, sizes, dtype.itemsize, _SAMPLES):
            return torch.frombuffer(samples, dtype=dtype)
    with torch.no_grad():
        return torch.cat([sample_of(part) for part in parts])


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        tensor = flat(tensor)
    stride = tensor.numel() // _SAMPLES + 1
    return tensor.as_strided([-(-tensor.numel() // stride)], [stride])
