"""Notices an average, an optimizer or a scheduler of the script's own that is not in the state."""

from __future__ import annotations

import collections
import dis
import itertools
import re
import sys
import time
import weakref
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from roost.ft._script.source import is_updated_from_itself
from roost.ft._script.variables import (
    Found,
    attributes_of,
    integers_of,
    methods_in_script,
    reach,
    script_frames,
    script_variables,
)
from roost.ft._state.registered import RegisteredState
from roost.ft._tensors import as_bytes, joined_samples, plain_parts, sample_of

_SECONDS_BETWEEN_SEARCHES = 60


class HandwrittenState:
    """Watches the part of the loop's body that follows the shares."""

    def __init__(self, state: RegisteredState) -> None:
        self._state = state
        self._searched_at = -float("inf")
        self._copies: list[_Copy] = []
        self._schedulers: list[tuple[str, Any, dict[str, int]]] = []
        self._files: set[str] = set()  # That may have the code which changes them.
        self._is_watching = False

    def note(self, must_search: bool = False) -> None:
        if must_search or time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._search()
        self._is_watching = True
        for copy in self._copies:
            copy.note()

    def check(self) -> bool:
        """Raises if anything has changed since note(). Returns whether that was called."""
        was_watching, self._is_watching = self._is_watching, False
        if not was_watching:
            return False
        schedulers, self._schedulers = self._schedulers, []
        lost = [label for label, each, counts in schedulers if integers_of(each) != counts]
        changed = [copy for copy in self._copies if copy.has_changed()]
        self._copies = [copy for copy in self._copies if copy not in changed]
        lost += [copy.label for copy in changed if copy.remembers(self._state, self._files)]
        if lost:
            owner = re.sub(r"(?<!^self)\.\w+$", "", lost[0])  # It may count its steps too.
            raise RuntimeError(
                f"`{owner}` changes in the loop, but is not in the state, so a restarted replica "
                f"would begin it anew; add an entry such as 'mine': {{'first': {owner}}} to state"
            )
        return True

    def _search(self) -> None:
        self._searched_at, state = time.monotonic(), self._state
        found = reach(script_variables(), beside=state.objects.values())
        functions = (each for _, each in found if type(each) is FunctionType)
        self._files = {each.__code__.co_filename for each in functions}
        self._files.update(frame.f_code.co_filename for frame in script_frames())
        self._schedulers = [
            (label, each, integers_of(each)) for label, each in found if self._is_scheduler(each)
        ]
        self._copies = _copies_among(found, list(state.parameters.by_name.values()))

    def _is_scheduler(self, value: object) -> bool:
        """One that is told the step's number has nothing to remember."""
        codes = [method.__code__ for method in methods_in_script(type(value))]
        return (
            any(code.co_name == "step" and code.co_argcount == 1 for code in codes)
            and any(map(_sets_rate, codes))
            and not any("shares" in code.co_names for code in codes)  # That is a trainer.
            and any(map(self._state.optimizers.knows, attributes_of(value).values()))
        )


class _Copy:
    """A dict or a list with a tensor for each parameter, of which one stands for all."""

    def __init__(self, label: str, container: Any, key: Any, alike: list[torch.Tensor]) -> None:
        self.label = label
        self._container, self._key = container, key
        self._parameters = alike  # Those of that one's shape.
        # These are as of note().
        self._noted: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None  # With a sample.
        self._sources: list[torch.Tensor] = []
        self._old_samples = torch.empty(0)

    def note(self) -> None:
        tensor = self._entry()
        self._noted = None if tensor is None else (weakref.ref(tensor), _sample(tensor))
        self._sources = self._parameters + [
            g for p in self._parameters if (g := p.grad) is not None and not g.is_sparse
        ]
        self._old_samples = joined_samples(self._sources)

    def has_changed(self) -> bool:
        tensor = self._entry()
        return self._noted is None or tensor is None or not _same(self._noted[1], _sample(tensor))

    def remembers(self, state: RegisteredState, files: set[str]) -> bool:
        """False if it is only overwritten, as for the log, or is a part of the state."""
        if self._noted is None or (tensor := self._entry()) is None:
            return False
        is_replaced = self._noted[0]() is not tensor
        name = re.findall(r"\w+", self.label)[-1]
        if is_replaced and not any(is_updated_from_itself(name, file) for file in files):
            return False
        sample, both = (
            _sample(tensor),
            torch.cat([self._old_samples, joined_samples(self._sources)]),
        )
        others = both.split(max(len(sample), 1))  # type: ignore[no-untyped-call]
        is_plain_copy = any(_same(sample, other) for other in others)
        return not (is_plain_copy or state.holds(tensor))

    def _entry(self) -> torch.Tensor | None:
        if sys.getrefcount(self._container) <= 2:  # The script has dropped it.
            return None
        container = self._container
        keys = container if isinstance(container, dict) else range(len(container))
        entry = container[self._key] if self._key in keys else None
        return entry if isinstance(entry, torch.Tensor) else None


def _copies_among(found: Found, parameters: list[torch.Tensor]) -> list[_Copy]:
    trained = collections.Counter(each.shape for each in parameters if each.requires_grad)
    copies = []
    for label, container in found:
        if not issubclass(type(container), dict | list):
            continue
        items = dict.items(container) if isinstance(container, dict) else enumerate(container)
        shapes = {
            key: each.shape
            for key, each in (items if len(container) <= 10 * len(parameters) else ())
            if issubclass(type(each), torch.Tensor) and not (each.is_nested or is_lazy(each))
            if each.shape in trained
        }
        if 2 * (collections.Counter(shapes.values()) & trained).total() > trained.total():
            key = min(shapes, key=lambda key: (trained[shapes[key]], -shapes[key].numel()))
            alike = [each for each in parameters if each.shape == shapes[key]]
            copies.append(_Copy(label, container, key, alike))
    return copies


def _sets_rate(code: CodeType) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code))
    stores = any(key.argval == "lr" and then.opname == "STORE_SUBSCR" for key, then in pairs)
    return stores and "param_groups" in code.co_names


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    parts = plain_parts(tensor)
    return sample_of(parts[-1]).clone() if parts else torch.empty(0)


def _same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.equal(as_bytes(ours), as_bytes(theirs.to(ours)))
