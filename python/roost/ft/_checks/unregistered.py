"""Watches the modules that are neither in the model nor in the state, such as a teacher."""

from __future__ import annotations

import time
import weakref

import torch

from roost.ft._script.objects import alive, name_in_script
from roost.ft._state.registered import RegisteredState
from roost.ft._tensors import full_digest, is_distributed, plain_parts, sample_of, version_of

_SECONDS_BETWEEN_SEARCHES = 60
_SAMPLED_PARAMETERS = 4


class UnregisteredModules:
    """One whose parameters change in a step, as a moving average's do, is lost at a restart."""

    def __init__(self, state: RegisteredState) -> None:
        self._state = state
        self._roots: list[tuple[weakref.ref[torch.nn.Module], list[weakref.ref[torch.Tensor]]]] = []
        self._searched_at = -float("inf")
        self._versions: list[list[object]] = []
        self._wrapped: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # By the state.

    def note(self, may_have_changed: bool = True) -> None:
        if time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._search()
        elif not may_have_changed:
            return
        self._versions = [_versions(parameters) for _, parameters in self._roots]

    def check(self, kind: type = torch.nn.Module) -> None:
        """Raises if a module of that class has changed since note()."""
        for (reference, parameters), versions in zip(self._roots, self._versions, strict=True):
            root = reference()
            if root is None or not isinstance(root, kind) or root in self._wrapped:
                continue
            if (now := _versions(parameters)) == versions:
                continue
            triples = zip(parameters, versions, now, strict=True)
            changed = [each() for each, old, new in triples if old != new]
            if changed[-1] is None or not self._state.has_copy_of(changed[-1]):
                raise RuntimeError(
                    f"{name_in_script(root)} changes in the loop, but is not in the state, so a "
                    "restarted replica would begin it anew; name it in state, or if it only "
                    "serves one share, make it there with copy.deepcopy"
                )
            self._wrapped.add(root)

    def _search(self) -> None:
        self._searched_at = time.monotonic()
        ours, known = set(map(id, self._state.modules.values())), self._state.parameters.names

        def is_unregistered(module: torch.nn.Module) -> bool:
            return id(module) not in ours and isinstance(vars(module).get("_parameters"), dict)

        modules = alive(torch.nn.Module, is_unregistered, lambda _: False)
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


def _versions(references: list[weakref.ref[torch.Tensor]]) -> list[object]:
    """A change through `.data` leaves the versions as they are, but hardly spares any parameter."""
    parameters = [reference() for reference in references]
    versions: list[object] = list(map(version_of, parameters))
    count = len(parameters)
    for index in {*range(0, count, count // _SAMPLED_PARAMETERS + 1), count - 1}:
        if (each := parameters[index]) is not None:
            versions[index] = versions[index], full_digest(map(sample_of, plain_parts(each)))
    return versions
