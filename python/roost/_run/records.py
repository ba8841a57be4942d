"""Turns plain values into lines of JSON and back, for the files of a detached job.

A value that JSON lacks becomes an object whose `@` names its type. Only Roost's own dataclasses,
named tuples, enums and C++ structs are made that way.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import enum
import functools
import importlib
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from roost import _core
from roost._run import events

# Types from these go by their bare names, so that journals stay readable if a module moves.
_HOMES = (events, _core)

_BUILT_IN: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "tuple": tuple,
    "range": lambda bounds: range(*bounds),
    "bytes": base64.b64decode,
    "path": Path,
}


def dumps(value: object) -> bytes:
    """One line, with its end."""
    return json.dumps(_encode(value)).encode() + b"\n"


def loads(line: bytes) -> Any:
    """Raises ValueError for a line that is cut short, or has a type that this version lacks."""
    try:
        return json.loads(line, object_hook=_decode)
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is not a record of this version of Roost: {error}") from None


def _encode(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return {"@": _name_of(type(value)), "name": value.name}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(each) for each in value]
    if (fields := _fields_of(value.__class__)) is not None:
        return {"@": _name_of(type(value))} | {n: _encode(getattr(value, n)) for n in fields}
    kind, plain = _as_built_in(value)
    return {"@": kind, "value": _encode(plain)}


def _as_built_in(value: object) -> tuple[str, object]:
    match value:
        case Mapping():
            return "dict", [list(item) for item in value.items()]
        case tuple():
            return "tuple", list(value)
        case range():
            return "range", [value.start, value.stop, value.step]
        case bytes():
            return "bytes", base64.b64encode(value).decode()
        case Path():
            return "path", str(value)
    raise TypeError(f"a {type(value).__qualname__} cannot be recorded")


def _decode(fields: dict[str, Any]) -> object:
    name = fields.pop("@")
    if name in _BUILT_IN:
        return _BUILT_IN[name](fields["value"])
    cls = _type_named(name)
    return cls[fields["name"]] if issubclass(cls, enum.Enum) else cls(**fields)


def _fields_of(cls: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "field_names"):
        return tuple(cls.field_names())
    return getattr(cls, "_fields", None)


def _name_of(cls: type[Any]) -> str:
    is_at_home = any(cls.__module__ == home.__name__ for home in _HOMES)
    return cls.__qualname__ if is_at_home else f"{cls.__module__}:{cls.__qualname__}"


@functools.cache
def _type_named(name: str) -> type[Any]:
    module, _, path = name.rpartition(":")
    homes = [importlib.import_module(module)] if module.startswith("roost.") else _HOMES
    for home in homes:
        with contextlib.suppress(AttributeError):
            found: type[Any] = operator.attrgetter(path)(home)
            if issubclass(found, enum.Enum) or _fields_of(found) is not None:
                return found
    raise KeyError(name)
