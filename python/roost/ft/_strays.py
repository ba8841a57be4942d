"""Watches the modules that are neither in the model nor in the state, such as a teacher."""

from __future__ import annotations

import time
import weakref

import torch

from roost.ft._objects import alive, name_in_script
from roost.ft._state import RegisteredState
from roost.ft._tensors import full_digest, is_distributed, plain_parts, sample_of, version_of

_SECONDS_BETWEEN_SEARCHES = 60
_SAMPLED_PARAMETERS = 4


class Strays:
    """One whose parameters change in a step, as a moving average's do, is lost at a restart."""

    def __init__(self, state: RegisteredState) -> None:
        self._state = state
        self._roots: list[tuple[weakref.ref[torch.nn.Module], list[weakref.ref[torch.Tensor]]]] = []
        self._searched_at = -float("inf")
        self._marks: list[object] = []
        self._wrapped: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # By the state.

    def note(self, may_have_changed: bool = True) -> None:
        if time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._search()
        elif not may_have_changed:
            return
        self._marks = [_mark(parameters) for _, parameters in self._roots]

    def check(self) -> None:
        """That none has changed since note()."""
        for (reference, parameters), mark in zip(self._roots, self._marks, strict=True):
            if (root := reference()) is None or root in self._wrapped or _mark(parameters) == mark:
                continue
            if not any(map(self._state.has_copy_of, root.parameters())):
                raise RuntimeError(
                    f"{name_in_script(root)} changes in the loop, but is not in the state, so a "
                    "restarted replica would begin it anew; name it in state"
                )
            self._wrapped.add(root)

    def _search(self) -> None:
        self._searched_at = time.monotonic()
        ours, known = set(map(id, self._state.modules.values())), self._state.parameters.names

        def is_stray(module: torch.nn.Module) -> bool:
            return id(module) not in ours and isinstance(vars(module).get("_parameters"), dict)

        modules = alive(torch.nn.Module, is_stray, lambda _: False)
        inner = {id(child) for module in modules for child in module._modules.values()}
        self._roots = []
        for root in (module for module in modules if id(module) not in inner):
            if root in self._wrapped:
                continue
            parameters: list[weakref.ref[torch.Tensor]] = [
                weakref.ref(each)
                for module in root.modules()
                for each in module._parameters.values()
                if type(each) is torch.nn.Parameter or (each is not None and is_distributed(each))
                # FSDP2's whole ones come and go.
                if is_distributed(each) or not hasattr(module, "_is_fsdp_managed_module")
                if id(each) not in known
            ]
            if parameters:
                self._roots.append((weakref.ref(root), parameters))


def _mark(references: list[weakref.ref[torch.Tensor]]) -> object:
    """A change through `.data` leaves the versions as they are, but hardly spares any parameter."""
    parameters = [each for reference in references if (each := reference()) is not None]
    chosen = parameters[:: len(parameters) // _SAMPLED_PARAMETERS + 1] + parameters[-1:]
    samples = [sample_of(part) for each in chosen for part in plain_parts(each)]
    return list(map(version_of, parameters)), full_digest(samples)
