"""Digests of state that are the same in every process that holds the same."""

from __future__ import annotations

import collections
import hashlib
import numbers
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from roost.ft._state.snapshot import References
from roost.ft._tensors import full_digest, is_plain, plain_parts, sample_of

_ALWAYS_IN_FULL_BYTES = 64 << 10


class Fingerprint(NamedTuple):
    tensors: int
    values: bytes
    """A digest of all but the tensors' elements."""


Fingerprints = dict[str, Fingerprint]


def fingerprint(value: Any, references: References, in_full: bool) -> Fingerprint:
    """A pickle would not do: it depends on the order of sets, and on which objects are one."""
    tensors: list[torch.Tensor] = []
    under_way: set[int] = set()

    def text(value: Any) -> str:
        if value is None or isinstance(value, str):
            return repr(value)
        if type(value) is torch.Tensor and is_plain(value) and id(value) not in references.names:
            tensors.append(value)  # Most are such, and the tests below are slow.
            return str(value.dtype)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, numbers.Integral):
            return repr(int(value))
        if isinstance(value, numbers.Real):  # A load may make a float of an integer.
            return repr(float(value)).removesuffix(".0")
        if id(value) in references.names or id(value) in under_way:
            return references.names.get(id(value), "...")
        if isinstance(value, torch.Tensor):
            tensors.extend(plain_parts(value))
            return str(value.dtype)
        under_way.add(id(value))
        try:
            return text_of_object(value)
        finally:
            under_way.remove(id(value))

    def text_of_object(value: Any) -> str:
        if isinstance(value, Mapping):
            items = sorted(((text(key), key) for key in value), key=lambda item: item[0])
            return "{" + ",".join(f"{name}:{text(value[key])}" for name, key in items) + "}"
        if isinstance(value, set | frozenset):
            return "{" + ",".join(sorted(map(text, value))) + "}"
        if isinstance(value, list | tuple | collections.deque):
            return "[" + ",".join(map(text, value)) + "]"
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            return value.__qualname__
        if isinstance(value, torch.device):
            return value.type
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:  # Pickle knows of it by another way, as of a regular expression.
            return type(value).__qualname__
        return reduced if isinstance(reduced, str) else text(reduced[:3])

    values = hashlib.blake2b(text(value).encode(errors="surrogatepass"), digest_size=8).digest()
    if not in_full:
        tensors = [
            t if t.nbytes <= _ALWAYS_IN_FULL_BYTES else sample_of(t.detach()) for t in tensors
        ]
    return Fingerprint(full_digest(tensors), values)
