"""Under DiLoCo: the shared copy of a part of the model, and its outer step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from roost._launch.algorithms import DiLoCo
from roost.ft._gradients import Gradients, Layout
from roost.ft._tensors import local_part


class Fragment(Layout):
    def __init__(
        self, parameters: Sequence[torch.nn.Parameter], settings: DiLoCo, state: dict[str, Any]
    ) -> None:
        super().__init__(parameters)
        self._settings = settings
        self._state = state
        state["shared"] = torch.empty(self.floats, dtype=torch.float32, device=self.device)
        if settings.momentum > 0:
            state["momentum"] = torch.zeros_like(state["shared"])
        for index, parameter in enumerate(parameters):
            self.slot(self.shared, index).copy_(local_part(parameter))

    @property
    def shared(self) -> torch.Tensor:
        weights: torch.Tensor = self._state["shared"]
        return weights

    def write_progress(self, vector: torch.Tensor) -> None:
        """As a gradient: from this replica's weights to the shared ones."""
        for index, parameter in enumerate(self.parameters):
            slot = self.slot(vector, index)
            torch.sub(self.slot(self.shared, index), local_part(parameter).float(), out=slot)

    def step(self, mean: torch.Tensor) -> None:
        if (beta := self._settings.momentum) > 0:
            mean.add_(self._state["momentum"].mul_(beta).add_(mean), alpha=beta)
        self.shared.add_(mean, alpha=-self._settings.lr)

    def adopt(self, alpha: float) -> None:
        for index, parameter in enumerate(self.parameters):
            own, shared = local_part(parameter), self.slot(self.shared, index)
            own.copy_(torch.lerp(shared, own.float(), alpha) if alpha else shared)


def cut(gradients: Gradients, settings: DiLoCo) -> list[list[torch.nn.Parameter]]:
    parameters = gradients.parameters[::-1]
    if isinstance(settings.fragments, int):
        return _cut_evenly(parameters, settings.fragments)
    unclaimed = {id(p): name for p, name in zip(gradients.parameters, gradients.names, strict=True)}
    parts = [
        [p for p in module.parameters() if unclaimed.pop(id(p), None) is not None]
        for module in settings.fragments
    ]
    if unclaimed:
        raise ValueError(f"{unclaimed.popitem()[1]} is in no fragment, so it would never be synced")
    if not all(parts):
        raise ValueError("a fragment has no trained parameter of its own in the model")
    return parts


def _cut_evenly(parameters: list[torch.nn.Parameter], count: int) -> list[list[torch.nn.Parameter]]:
    if count > len(parameters):
        raise ValueError(f"{len(parameters)} parameters cannot make {count} fragments")
    parts: list[list[torch.nn.Parameter]] = [[]]
    total, passed = sum(parameter.numel() for parameter in parameters), 0
    for index, parameter in enumerate(parameters):
        is_full = (passed + parameter.numel() / 2) * count > total * len(parts)
        is_needed = len(parameters) - index <= count - len(parts)
        if parts[-1] and len(parts) < count and (is_full or is_needed):
            parts.append([])
        parts[-1].append(parameter)
        passed += parameter.numel()
    return parts
