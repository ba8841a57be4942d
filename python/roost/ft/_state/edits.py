"""Keeps a checkpoint from undoing what the user has changed in the script since."""

from __future__ import annotations

import contextlib
import enum
import linecache
import math
import sys
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from roost._common.objects import module_globals
from roost._common.stderr import warn
from roost._core import Reason
from roost.ft._errors import MismatchError
from roost.ft._state.internal import InternalState
from roost.ft._tensors import is_plain

_MAX_ITEMS = 64
_MAX_RECORDED_CHANGES = 32
_OTHER = "..."

Hyperparameters = dict[str, Any]


def summarize(value: Any, depth: int = 6) -> Any:
    """Copies the numbers and strings in a small value, and puts a placeholder for all else."""
    if type(value) is torch.Tensor and is_plain(value) and value.numel() <= _MAX_ITEMS:
        return summarize(value.tolist(), depth)
    if value is None or type(value) in (bool, int, float, str):
        return _OTHER if value != value else value
    if not (isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS and depth):
        return _OTHER
    if isinstance(value, dict):
        return {k: summarize(v, depth - 1) for k, v in value.items() if type(k) in (int, str)}
    return [summarize(each, depth - 1) for each in value]


def program_text() -> str:
    """The command's arguments, the script, and the modules beside it that it has imported."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    folder, texts = f"{Path(script).absolute().parent}/", []
    for module in list(sys.modules.values()) if script else ():
        with contextlib.suppress(AttributeError, KeyError):  # A lazy one would import at a getattr.
            file = module_globals(module)["__file__"] or ""
            if file.startswith(folder) and file.endswith(".py") and "-packages/" not in file:
                texts.append("".join(linecache.getlines(file)))  # A job's snapshot is in there.
    return repr(sys.argv[1:]) + "".join(sorted({*texts, "".join(linecache.getlines(script))}))


def refuse_other_order(saved: list[str], ours: list[str]) -> None:
    """For an edited script. In one that is unchanged, another order can only come from a set."""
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
    """In a program that has been edited: short numbers, and texts that stand in it."""
    ROUND = enum.auto()
    """Only round numbers, and only if the run has never changed them."""


def merge(saved: Any, then: Any, now: Any, name: str, trust: Trust) -> Any:
    """The saved value, but for what the script makes otherwise now than when the run began.

    `then` and `now` are summaries.
    """
    if then == now or _OTHER in (then, now):
        return saved
    if isinstance(saved, dict) and isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - now.keys():
            if trust is Trust.ALL and key in saved and summarize(saved[key]) == then[key] != _OTHER:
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
    is_constant = summarize(saved) == then and _is_whole([then, now])
    is_edit = trust is Trust.ALL or ("seed" not in name.lower() and _is_typed(then, now, trust))
    if not is_edit or (trust is Trust.ROUND and not is_constant):
        if is_edit or trust is Trust.TYPED:
            warn(f"{name} keeps the checkpoint's value, though it begins as {now!r:.60} here")
        return saved
    if not is_constant:
        raise MismatchError(
            Reason.MISMATCH,
            f"cannot resume: {name} is {now!r} here and was {then!r} when the run began, which has "
            "changed it since. Set it back, and change it inside the loop if you wish",
        )
    warn(f"{name} is {now!r} from here on, and was {then!r}")
    if isinstance(saved, torch.Tensor):
        return saved.new_tensor(now)
    return type(saved)(now) if is_list else now


def _is_whole(summary: Any) -> bool:
    return repr(_OTHER) not in repr(summary)


def _is_typed(then: Any, now: Any, trust: Trust) -> bool:
    def is_short(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(is_short, value))
        if type(value) is int:
            is_round = len(str(abs(value)).rstrip("0")) <= 2 or value.bit_count() == 1
            return is_round or (trust is Trust.TYPED and abs(value) < 10**6)
        if type(value) is float and math.isfinite(value):  # It may have been through fp32.
            near = (float(f"{value:.3g}"), Fraction(value).limit_denominator(12))
            is_near = any(math.isclose(value, each, rel_tol=1e-7) for each in near)
            return is_short(round(value)) if abs(value) >= 10**6 else is_near
        return value is None or type(value) in (bool, float)

    if isinstance(now, str) and trust is Trust.TYPED:
        return any(f"{quote}{now}{quote}" in program_text() for quote in "'\"")
    return is_short([then, now])


class ChangesBetweenLoops:
    """What code outside the loops has done to the optimizers' settings, and to what is frozen.

    After a restart that code runs again, on the restored state, and its changes are undone. That is
    right only if it is the same code.
    """

    def __init__(self, internal: InternalState, initial: Hyperparameters) -> None:
        self._internal = internal
        internal["between_loops"] = {}  # Checkpoints of format 1 may lack it.
        self._initial = self._before = initial

    def begin(self, settings: Hyperparameters) -> None:
        self._before = settings

    def record(self, settings: Hyperparameters) -> None:
        for name, (old, new) in self._changes(settings).items():
            history = self._internal.get("between_loops", {}).setdefault(name, [])
            if len(history) < _MAX_RECORDED_CHANGES:
                history.append((old, new))
        self._before = settings

    def refuse_new_ones(self, settings: Hyperparameters) -> None:
        for name, (restored, now) in self._changes(settings).items():
            history = self._internal.get("between_loops", {}).get(name, [])
            if "between_loops" not in self._internal or len(history) == _MAX_RECORDED_CHANGES:
                continue
            if now == self._initial.get(name) or any(now == new for _, new in history):
                continue
            pairs = [(old, new) for old, new in history if type(old) is type(new) is float and old]
            ratios, terms = [new / old for old, new in pairs], [new - old for old, new in pairs]
            if pairs and any(
                math.isclose(now, each, abs_tol=1e-15)
                for each in (
                    *(restored * ratio for ratio in (*ratios, math.prod(ratios))),
                    *(restored + term for term in (*terms, sum(terms))),
                )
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
