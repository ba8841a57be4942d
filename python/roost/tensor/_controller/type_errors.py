"""Keeps the message of a TypeError, which torch's operators would turn into NotImplemented."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_COMPARISONS = "eq ne lt le gt ge"
_last = threading.local()


def type_error(message: str) -> TypeError:
    _last.message = message
    return TypeError(message)


def keep_type_errors(cls: type[torch.Tensor]) -> None:
    names = [f"__{form}{name}__" for name in _ARITHMETIC.split() for form in ("", "i")]
    for name in (*names, *map("__{}__".format, _COMPARISONS.split())):
        if hasattr(torch.Tensor, name):
            setattr(cls, name, _explained(getattr(torch.Tensor, name)))
    for name in _ARITHMETIC.split():
        setattr(cls, f"__r{name}__", _explained(_reflected(name)))


def _explained(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def explained(self: Any, other: Any) -> Any:
        if (result := operator(self, other)) is NotImplemented:
            _last.message = None
            operator(self, other)
            if _last.message is not None:
                raise TypeError(_last.message)
        return result

    return explained


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    """Python asks a subclass first, and torch's own reflected forms round differently."""
    forward, reflected = (getattr(torch.Tensor, f"__{form}{name}__") for form in ("", "r"))
    return lambda self, other: (
        forward(other, self) if isinstance(other, torch.Tensor) else reflected(self, other)
    )
