"""Turns values into the bodies of messages, and back.

A body is a bare pickle, or else `_MARK`, a count, the sizes of a pickle and of the large buffers
that it refers to, and then each of those at an aligned offset.
"""

from __future__ import annotations

import errno
import functools
import importlib
import io
import itertools
import marshal
import pickle
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from roost._core import is_plain
from roost.actor._tensors import reduce_torch

Body = bytes | memoryview
Packed = bytes | list[Any]
"""A body, or its pieces. Those alias the value's buffers until they are sent."""

_MARK = b"R"
_ALIGNMENT = 64
# A smaller buffer is copied into the pickle. The runtime hands a body with a larger one over as
# writable memory, so that arrays can use it in place.
_MIN_OUT_OF_BAND = 64 << 10


class _Pieces(list[Any]):
    """A file that keeps what it is given, since pickle writes large strings without a copy."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        # cloudpickle would drop the file's name, which a remote traceback needs.
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)  # type: ignore[arg-type]
        if kind.__module__ in ("torch", "torch.nn.parameter", "torch.storage"):
            return reduce_torch(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Threads that enter one package by different submodules take its import locks in opposite
        # orders, and Python then lets one of them see it half imported.
        for package in itertools.accumulate(module.split(".")[:2], "{}.{}".format):
            importlib.import_module(package)
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_fill_unless_original, found)
        return found


def _fill_unless_original(fill: Callable[[type, Any], type], cls: type, state: Any) -> type:
    """A class that comes back to the process that defined it keeps its own methods and globals."""
    is_original = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return cls if is_original else fill(cls, state)


def pack(value: object) -> Packed:
    if is_plain(value):
        return pickle.dumps(value, 5)
    stream, buffers = _Pieces(), []

    def keeps_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _MIN_OUT_OF_BAND:
            buffers.append(raw)
        return raw.nbytes < _MIN_OUT_OF_BAND

    try:
        _Pickler(stream, 5, keeps_in_band).dump(value)
    except (RecursionError, pickle.PicklingError) as error:
        if not isinstance(error, RecursionError) and "deep recursion" not in str(error):
            raise
        raise pickle.PicklingError(
            "the message is nested too deeply for Python's recursion limit of "
            f"{sys.getrecursionlimit()}; flatten it"
        ) from None
    sizes = [sum(memoryview(piece).nbytes for piece in stream), *map(len, buffers)]
    header = _MARK + struct.pack(f"<I{len(sizes)}Q", len(sizes), *sizes)
    pieces, offset = [header, *stream], len(header) + sizes[0]
    for buffer in buffers:
        pieces += [bytes(-offset % _ALIGNMENT), buffer]
        offset += -offset % _ALIGNMENT + len(buffer)
    return pieces


def dumps(value: object) -> bytes:
    """A body within a body, for what must be unpacked apart."""
    packed = pack(value)
    return packed if isinstance(packed, bytes) else b"".join(packed)


def unpack(body: Body) -> Any:
    if not body:
        raise OSError(errno.EMFILE, "a large message was lost for lack of a free file descriptor")
    if body[0] != _MARK[0]:
        return pickle.loads(body)
    (count,) = struct.unpack_from("<I", body, 1)
    size, *buffer_sizes = struct.unpack_from(f"<{count}Q", body, 5)
    view = memoryview(bytearray(body) if buffer_sizes and isinstance(body, bytes) else body)
    offset = 5 + 8 * count + size
    stream, buffers = view[offset - size : offset], []
    for buffer_size in buffer_sizes:
        offset += -offset % _ALIGNMENT + buffer_size
        buffers.append(view[offset - buffer_size : offset])
    file: Any = io.BytesIO(stream) if size < _MIN_OUT_OF_BAND else _Reader(stream)
    return _Unpickler(file, buffers=buffers).load()


class _Reader:
    """Reads a large pickle where it lies; BytesIO would copy it first."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def _take(self, size: int) -> memoryview:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def read(self, size: int) -> bytes:
        return bytes(self._take(size))

    def readinto(self, target: memoryview) -> int:
        target[:] = self._take(len(target))
        return len(target)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")
