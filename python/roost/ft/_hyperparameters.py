"""Keeps a checkpoint from undoing what the user has changed in the script since."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from roost._core import Reason
from roost.ft._errors import MismatchError

_MAX_ITEMS = 64
_MAX_RECORDED_CHANGES = 16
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


def merge(saved: Any, then: Any, now: Any, name: str, is_schedule: bool) -> Any:
    """The saved value, but for what the script makes otherwise now than when the run began.

    `then` and `now` are outlines. Outside schedulers only numbers of few digits count, as one that
    a script makes anew at each start is a time or a seed.
    """
    if then == now or _OTHER in (then, now):
        return saved
    if isinstance(saved, dict) and isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - now.keys():
            if is_schedule and key in saved and outline(saved[key]) == then[key] != _OTHER:
                del saved[key]
        for key in now:
            if key in saved and key in then:
                saved[key] = merge(saved[key], then[key], now[key], f"{name}[{key!r}]", is_schedule)
            elif key not in saved and key not in then and _is_whole(now[key]):
                saved[key] = now[key]
        return saved
    is_list = type(saved) in (list, tuple) and isinstance(then, list) and isinstance(now, list)
    if is_list and len(saved) == len(then) == len(now):
        triples = enumerate(zip(saved, then, now, strict=True))
        return type(saved)(merge(*each, f"{name}[{i}]", is_schedule) for i, each in triples)
    if not (is_schedule or (_is_typed(then) and _is_typed(now))):
        return saved
    if outline(saved) != then or not _is_whole([then, now]):
        raise MismatchError(
            Reason.MISMATCH,
            f"cannot resume: {name} is {now!r} here and was {then!r} when the run began, which has "
            "changed it since. Set it back, and change it inside the loop if you wish",
        )
    if isinstance(saved, torch.Tensor):
        return torch.full_like(saved, now)
    return type(saved)(now) if is_list else now


def _is_whole(outlined: Any) -> bool:
    return repr(_OTHER) not in repr(outlined)


def _is_typed(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_typed, value))
    if type(value) is int:
        return len(str(abs(value)).rstrip("0")) <= 4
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
        self._initial = self._before = initial

    def begin(self, settings: Settings) -> None:
        self._before = settings

    def record(self, settings: Settings) -> None:
        for name, (old, new) in self._changes(settings).items():
            history = self._own.setdefault("between_loops", {}).setdefault(name, [])
            history.append((old, new))
            del history[1:-_MAX_RECORDED_CHANGES]
        self._before = settings

    def refuse_new_ones(self, settings: Settings) -> None:
        for name, (restored, now) in self._changes(settings).items():
            history = self._own.get("between_loops", {}).get(name, [])
            if now == self._initial.get(name) or any(now == new for _, new in history):
                continue
            ratios = [new / old for old, new in history if type(old) is type(new) is float and old]
            if ratios and any(
                math.isclose(now, restored * r) for r in (*ratios, math.prod(ratios))
            ):
                continue
            raise MismatchError(
                Reason.MISMATCH,
                f"cannot resume: before its loop the script sets {name} to {now!r}, which the "
                f"checkpoint's {restored!r} would undo. Set it inside the loop, and leave out no "
                "loop that is over",
            )

    def _changes(self, settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        return {
            name: (self._before[name], value)
            for name, value in settings.items()
            if self._before.get(name, value) != value
        }
