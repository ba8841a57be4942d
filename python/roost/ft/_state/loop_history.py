"""Lets a script that starts again from its first line find where its loaded state belongs."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import torch

from roost.ft._tensors import to_bytearray

_MAX_KEPT_METRICS = 64


class LoopHistory:
    """The loops and the calls of `once` outside them that a job has been through.

    A loop is known by its total. Its place in the order would not do, since a script may leave out
    the loops that `completed` has passed.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        # `loop` holds the total of the newest one, if any has begun.
        state.update(loop=[], left_early=[], results=[], has_broken=False)
        self._results_used = 0
        self._previous_loop = ""
        self._is_announced = False
        self._totals: set[int | None] = set()
        self.is_catching_up = False

    @property
    def has_broken(self) -> bool:
        """The newest loop has been left by a `break`."""
        return bool(self._state.get("has_broken"))

    @has_broken.setter
    def has_broken(self, value: bool) -> None:
        self._state["has_broken"] = value

    def on_restored(self) -> None:
        self.is_catching_up = bool(self._state["loop"] or self._state["results"])

    def arrive(self) -> None:
        self.is_catching_up = False
        self._results_used = len(self._state["results"])

    def has_passed(self, total: int | None, completed: int) -> bool:
        if not self.is_catching_up:
            return False
        if self._state["loop"] == [total]:
            return self.has_broken
        return total in self._state["left_early"] or (total is not None and total <= completed)

    def announce_loop(self, total: int | None) -> None:
        self._is_announced, self._previous_loop = True, str(total)

    def has_looped(self, completed: int) -> bool:
        """Whether the newest call of `steps` has given more than one step."""
        return bool(completed - self._state.get("began", 0) > 1)

    def enter_loop(self, total: int | None, completed: int, arrive: Callable[[], None]) -> None:
        """Called before each step. `arrive` may load the state again."""
        is_restored = self.is_catching_up and self._state["loop"] == [total]
        arrive()
        if self._is_announced and not is_restored:
            self._state["began"] = completed
        self._is_announced = False
        for previous in self._state["loop"]:
            is_open = previous != total and (previous is None or previous > completed)
            if is_open and previous not in self._state["left_early"]:
                self._state["left_early"].append(previous)
        self._state["loop"], self.has_broken = [total], False

    def count_step(self, total: int | None, taken: int) -> None:
        """A call of `steps` for each single step, as in `next(replica.steps())`, is no loop."""
        if taken == 1 and total in self._totals:
            raise RuntimeError(
                f"a second loop goes through steps({total}), and a restarted replica could not "
                "tell it from the first; give each loop the number of its own last step"
            )
        if taken == 2:
            self._totals.add(total)

    def awaits_loop(self, completed: int) -> bool:
        """Whether the script has passed a loop, and its state is from the middle of a later one."""
        is_open = any(total is None or total > completed for total in self._state["loop"])
        is_on_its_way = self.is_catching_up and self._is_announced
        return is_on_its_way and is_open and self.has_looped(completed) and not self.has_broken

    def keep_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Keeps those of a loop's last step, for the code after that loop in a restarted script."""
        if len(kept := self._state.setdefault("metrics", {})) >= _MAX_KEPT_METRICS:
            del kept[min(kept)]
        kept[step] = dict(metrics)

    def metrics_at(self, step: int) -> dict[str, float]:
        return collections.defaultdict(
            lambda: math.nan, self._state.get("metrics", {}).get(step, {})
        )

    def recall(self, function: object, is_edited: bool) -> bytes | None:
        """Returns the result that this call of `once` had before a restart, if it was made.

        A restarted script may leave calls out, as one does that saves only the best model.
        """
        results, calls = self._state["results"], self._state.get("calls", {})
        # Checkpoints of format 1 have the results, but not the calls.
        left = range(self._results_used, len(results) if self.is_catching_up else 0)
        here = [i for i in left if i not in calls or calls[i][0] == self._previous_loop]
        same = [i for i in here if i not in calls or calls[i][1] == _name_of(function)]
        if (index := next(iter(same or here * is_edited), None)) is None:
            return None
        self._results_used = index + 1
        return bytes(to_bytearray(results[index]))

    def keep_result(self, function: object, result: bytes) -> None:
        """Keeps it as a tensor, which a snapshot need not copy."""
        results, calls = self._state["results"], self._state.setdefault("calls", {})
        calls[len(results)] = (self._previous_loop, _name_of(function))
        results.append(torch.frombuffer(bytearray(result), dtype=torch.uint8))
        self._results_used = len(results)


def _name_of(function: Any) -> str:
    """A lambda is known by the names that it uses, since an edit may move it to another line."""
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    return " ".join(sorted({*function.__code__.co_names, *function.__code__.co_freevars}))
