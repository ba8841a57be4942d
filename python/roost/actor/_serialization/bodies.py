"""Turns values into the bodies of messages, and back. src/bindings/packing.cpp has their layout."""

from __future__ import annotations

import errno
import functools
import importlib
import io
import itertools
import marshal
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NewType, ParamSpec

import cloudpickle

from roost._common.small_arrays import MAX_BYTES, form_of, maker_of
from roost._common.torch_pickling import TORCH_MODULES, reduce_torch
from roost._core import GENERAL_MARK, PLAIN_MARK, pack_parts, pack_plain, unpack_parts
from roost.actor._serialization.by_name import (
    Imported,
    find_imported,
    find_misnamed_class,
    reduce_by_name,
)
from roost.actor._serialization.by_value import received_code, register_received

Body = bytes | memoryview
Packed = bytes | list[Any]
"""A body, or its pieces. The pieces alias the value's buffers until they are sent."""

CachedFunction = type(functools.cache(int))

# A smaller buffer is copied into the pickle. The runtime hands a body with a larger one over as
# writable memory, so that arrays can use it in place.
_MIN_OUT_OF_BAND = MAX_BYTES + 1
# It stands for a small array in a pickle. Loading that puts in whatever it is given as the buffer.
_PLACEHOLDER = pickle.PickleBuffer(bytearray(1))
_dumps_plain = functools.partial(pickle.dumps, protocol=5, buffer_callback=operator.not_)


class DistributedValue(TypeError):
    """Pickling has met a value that lives on other procs, which only an extension can send."""


class _Pieces(list[Any]):
    """A file that keeps what it is given, since pickle writes large strings without a copy."""

    write = list.append


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    culprits: list[str] | None = None
    """If this is a list, each function's globals are tried first, and those that fail are added."""
    parts: list[tuple[bytes | None, object]] | None = None
    """If this is a list, small arrays are added with their forms, and left out of the pickle."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # cloudpickle would drop the file's name, which a remote traceback needs.
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)
        if self.parts is not None and (form := form_of(value)) is not None:
            self.parts.append((form, value))
            return _itself, (_PLACEHOLDER,)
        if kind.__module__ in TORCH_MODULES:
            return reduce_torch(value)
        if kind in _REDUCERS and _has_no_module(value):
            return _REDUCERS[kind](value)
        if kind is functools.cached_property:  # It has a lock before Python 3.12.
            return kind, (value.func,), {"attrname": value.attrname}
        if (reduced := super().reducer_override(value)) is NotImplemented:
            return reduce_by_name(value) or NotImplemented
        if kind is types.FunctionType:
            self._name_imports(value, reduced[2][1]["__globals__"])
        elif len(reduced) > 2 and (found := find_misnamed_class(value)):
            return found.__reduce__()
        return reduced

    def _name_imports(self, function: types.FunctionType, used: dict[str, Any]) -> None:
        """Puts names in place of the globals that the receiver has to import for itself."""
        for name, value in used.items():
            if value is os.environ:
                used[name] = Imported("os", "environ", type(value).__name__)
            elif self.culprits is not None and not _can_copy(value):
                if (found := find_imported(value)) is not None:
                    used[name] = found
                else:
                    self.culprits.append(f"{function.__qualname__} uses the global {name!r}")


def _itself(value: object) -> object:
    return value


def _can_copy(value: object) -> bool:
    try:
        if not isinstance(value, type | types.FunctionType):  # Their own globals get their turn.
            Pickler(_Pieces(), 5, lambda buffer: False).dump(value)
    except Exception as error:
        return isinstance(error, DistributedValue)
    return True


def _has_no_module(value: Any) -> bool:
    return value.__module__ == "__main__" or "<locals>" in getattr(value, "__qualname__", "")


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    register_received(cached := functools.lru_cache(**parameters)(function))
    return cached


# What scripts define, and cloudpickle leaves to go by name or fails at.
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    CachedFunction: lambda it: (_cache, (it.__wrapped__, it.cache_parameters())),
    NewType: lambda it: (NewType, (it.__name__, it.__supertype__)),
    ParamSpec: lambda it: (ParamSpec, (it.__name__,)),
}


class _Unpickler(pickle.Unpickler):
    renews_classes = True

    def find_class(self, module: str, name: str) -> Any:
        # Threads that enter one package by different submodules take its import locks in opposite
        # orders, and Python then lets one of them see it half imported.
        for package in itertools.accumulate(module.split(".")[:2], "{}.{}".format):
            importlib.import_module(package)
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_fill_class, found, self.renews_classes)
        if name == "_function_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_fill_function, found)
        return found


def _fill_class(fill: Callable[[type, Any], type], renews: bool, cls: type, state: Any) -> None:
    """A class that comes back to the process that defined it keeps its own methods and globals."""
    if cls in received_code:
        is_kept = not renews
    else:
        is_kept = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    if not is_kept:
        fill(cls, state)
        register_received(cls)


def _fill_function(fill: Callable[[Any, Any], None], function: Any, state: Any) -> None:
    """Globals that it shares with a function that came earlier keep their values."""
    for name in state[1]["__globals__"].keys() & function.__globals__.keys():
        del state[1]["__globals__"][name]
    fill(function, state)
    register_received(function)


def pack(value: object, kind: type[Pickler] = Pickler) -> Packed:
    if kind is Pickler and (body := pack_plain(value, form_of, _PLACEHOLDER, _dumps_plain)):
        return body
    culprits: list[str] = []
    try:
        return _pack(value, kind, None)
    except DistributedValue:
        raise
    except Exception:
        pass  # The fault may lie with an import, and to look for those is slow.
    try:
        return _pack(value, kind, culprits)
    except (RecursionError, pickle.PicklingError, TypeError) as error:
        if isinstance(error, RecursionError) or "deep recursion" in str(error):
            raise pickle.PicklingError(
                "the message is nested too deeply for Python's recursion limit of "
                f"{sys.getrecursionlimit()}; flatten it"
            ) from None
        if culprits and not isinstance(error, DistributedValue):
            raise type(error)(
                f"{error}: {culprits[-1]}; make that in the actor, or import it from a module"
            ) from None
        raise


def _pack(value: object, kind: type[Pickler], culprits: list[str] | None) -> Packed:
    stream = _Pieces()
    parts: list[tuple[bytes | None, object]] = []

    def keeps_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer is _PLACEHOLDER:
            return False
        raw = buffer.raw()
        if raw.nbytes >= _MIN_OUT_OF_BAND:
            parts.append((None, raw))
        return raw.nbytes < _MIN_OUT_OF_BAND

    pickler = kind(stream, 5, keeps_in_band)
    pickler.culprits, pickler.parts = culprits, parts
    pickler.dump(value)
    return pack_parts(stream, parts)


def dumps(value: object, kind: type[Pickler] = Pickler) -> bytes:
    """Packs a value into one `bytes`, which can lie within another body and be unpacked apart."""
    packed = pack(value, kind)
    return packed if isinstance(packed, bytes) else b"".join(packed)


def unpack(body: Body, renews_classes: bool = True) -> Any:
    """With `renews_classes`, a class that has come before gets the methods of this copy."""
    if not body:
        raise OSError(errno.EMFILE, "a large message was lost for lack of a free file descriptor")
    if (mark := body[0]) != PLAIN_MARK and mark != GENERAL_MARK:
        return pickle.loads(body)
    stream, buffers = unpack_parts(body, maker_of)
    if mark == PLAIN_MARK:
        return pickle.loads(stream, buffers=buffers)
    file: Any = (
        io.BytesIO(stream) if len(stream) < _MIN_OUT_OF_BAND else _Reader(memoryview(stream))
    )
    unpickler = _Unpickler(file, buffers=buffers)
    unpickler.renews_classes = renews_classes
    return unpickler.load()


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
