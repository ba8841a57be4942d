"""Keeps a checkpoint from undoing what the user has changed in the script since."""

from __future__ import annotations

import contextlib
import enum
import linecache
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from roost._core import Reason
from roost._printable import printable
from roost.ft._errors import MismatchError
from roost.ft._seeds import derive_seed

_MAX_ITEMS = 64
_MAX_RECORDED_CHANGES = 32
_OTHER = "..."

Settings = dict[str, Any]


def outline(value: Any, depth: int = 6) -> Any:
    """A copy of the few plain values in it."""
    if type(value) is torch.Tensor and value.shape in ((), (1,)) and not value.is_meta:
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return _OTHER if value != value else value
    if not (isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS and depth):
        return _OTHER
    if isinstance(value, dict):
        return {k: outline(v, depth - 1) for k, v in value.items() if type(k) in (int, str)}
    return [outline(each, depth - 1) for each in value]


def program_digest() -> int:
    """Of the command's arguments, the script, and the modules beside it that it has imported."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    folder, texts = f"{Path(script).absolute().parent}/", []
    for module in list(sys.modules.values()) if script else ():
        with contextlib.suppress(AttributeError, KeyError):  # A lazy one would import at a getattr.
            file = object.__getattribute__(module, "__dict__")["__file__"] or ""
            if file.startswith(folder) and file.endswith(".py") and "-packages/" not in file:
                texts.append("".join(linecache.getlines(file)))  # A job's snapshot is in there.
    return derive_seed(*sys.argv[1:], *sorted({*texts, "".join(linecache.getlines(script))}))


def refuse_other_order(saved: list[str], ours: list[str]) -> None:
    """Only in a program that has not been edited must it come from a set."""
    if set(saved) == set(ours) and saved != ours:
        name, other = next(pair for pair in zip(ours, saved, strict=True) if pair[0] != pair[1])
        raise MismatchError(
            Reason.MISMATCH,
            f"cannot resume: the model has {name} where the checkpoint has {other}. Build it in "
            "the same order; if that is a set's, give the same PYTHONHASHSEED",
        )


class Trust(enum.Enum):
    """Which differences are taken for edits. A script may also draw a number, or measure it."""

    ALL = enum.auto()
    TYPED = enum.auto()
    """Those of numbers with few digits, in a program that has been edited."""
    ROUND = enum.auto()
    """With still fewer if they are integers, and only if the run has never changed them."""


def merge(saved: Any, then: Any, now: Any, name: str, trust: Trust) -> Any:
    """The saved value, but for what the script makes otherwise now than when the run began.

    `then` and `now` are outlines.
    """
    if then == now or _OTHER in (then, now):
        return saved
    if isinstance(saved, dict) and isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - now.keys():
            if trust is Trust.ALL and key in saved and outline(saved[key]) == then[key] != _OTHER:
                del saved[key]
        for key in now:
            if key in saved and key in then:
                saved[key] = merge(saved[key], then[key], now[key], f"{name}[{key!r}]", trust)
            elif key not in saved and key not in then and _is_whole(now[key]):
                saved[key] = now[key]
        return saved
    is_list = type(saved) in (list, tuple) and isinstance(then, list) and isinstance(now, list)
    if is_list and len(saved) == len(then) == len(now):
        triples = enumerate(zip(saved, then, now, strict=True))
        return type(saved)(merge(*each, f"{name}[{i}]", trust) for i, each in triples)
    digits = 4 if trust is Trust.TYPED else 2
    if trust is not Trust.ALL and ("seed" in name.lower() or not _is_typed([then, now], digits)):
        return saved
    is_constant = outline(saved) == then and _is_whole([then, now])
    if not is_constant and trust is Trust.ROUND:
        _say(
            f"{name} begins as {now!r} here and began as {then!r}; it keeps the checkpoint's value"
        )
        return saved
    if not is_constant:
        raise MismatchError(
            Reason.MISMATCH,
            f"cannot resume: {name} is {now!r} here and was {then!r} when the run began, which has "
            "changed it since. Set it back, and change it inside the loop if you wish",
        )
    _say(f"{name} is {now!r} from here on, and was {then!r}")
    if isinstance(saved, torch.Tensor):
        return torch.full_like(saved, now)
    return type(saved)(now) if is_list else now


def _say(remark: str) -> None:
    print(f"roost: {printable(remark)}", file=sys.stderr, flush=True)


def _is_whole(outlined: Any) -> bool:
    return repr(_OTHER) not in repr(outlined)


def _is_typed(value: Any, digits: int) -> bool:
    if isinstance(value, list):
        return all(_is_typed(each, digits) for each in value)
    if type(value) is int:
        return len(str(abs(value)).rstrip("0")) <= digits
    if type(value) is float:  # It may have been through fp32.
        return math.isclose(value, float(f"{value:.3g}"), rel_tol=1e-7)
    return value is None or type(value) is bool


class ChangesBetweenLoops:
    """What code outside the loops has done to the optimizers' settings, and to what is frozen.

    After a restart that code runs again, on the restored state, and its changes are undone. That is
    right only if it is the same code.
    """

    def __init__(self, own: dict[str, Any], initial: Settings) -> None:
        self._own = own
        own["between_loops"] = {}  # Checkpoints of format 1 may lack it.
        self._initial = self._before = initial

    def begin(self, settings: Settings) -> None:
        self._before = settings

    def record(self, settings: Settings) -> None:
        for name, (old, new) in self._changes(settings).items():
            history = self._own.get("between_loops", {}).setdefault(name, [])
            if len(history) < _MAX_RECORDED_CHANGES:
                history.append((old, new))
        self._before = settings

    def refuse_new_ones(self, settings: Settings) -> None:
        for name, (restored, now) in self._changes(settings).items():
            history = self._own.get("between_loops", {}).get(name, [])
            if "between_loops" not in self._own or len(history) == _MAX_RECORDED_CHANGES:
                continue
            if now == self._initial.get(name) or any(now == new for _, new in history):
                continue
            ratios = [new / old for old, new in history if type(old) is type(new) is float and old]
            if ratios and any(
                math.isclose(now, restored * r) for r in (*ratios, math.prod(ratios))
            ):
                continue
            raise MismatchError(
                Reason.MISMATCH,
                f"cannot resume: outside its loops the script sets {name} to {now!r}, which the "
                f"checkpoint's {restored!r} would undo. Set it inside the loop, and leave out no "
                "loop that is over",
            )

    def _changes(self, settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        return {
            name: (self._before[name], value)
            for name, value in settings.items()
            if self._before.get(name, value) != value
        }
