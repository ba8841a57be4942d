"""DiLoCo's shared copy of a part of the model, and the outer step that updates it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from roost._run.algorithms import DiLoCo
from roost.ft._gradients import Gradients
from roost.ft._layout import FlatLayout
from roost.ft._tensors import as_real, local_part


class Fragment(FlatLayout):
    def __init__(
        self, parameters: Sequence[torch.Tensor], settings: DiLoCo, state: dict[str, Any]
    ) -> None:
        super().__init__(parameters, keeps_doubles=not settings.quantize)
        self._settings = settings
        self._state = state
        state["shared"] = torch.zeros(self.floats, dtype=torch.float32, device=self.device)
        if settings.momentum > 0:
            state["momentum"] = torch.zeros_like(state["shared"])
        for index, parameter in enumerate(parameters):
            self.slot(self.shared, index).copy_(_weights_of(parameter))

    @property
    def shared(self) -> torch.Tensor:
        weights: torch.Tensor = self._state["shared"]
        return weights

    def write_progress(self, vector: torch.Tensor) -> None:
        """Writes the outer gradient: the shared weights less this replica's."""
        self.clear_padding(vector)
        for index, parameter in enumerate(self.parameters):
            slot = self.slot(vector, index)
            torch.sub(
                self.slot(self.shared, index), _weights_of(parameter).to(slot.dtype), out=slot
            )

    def step(self, mean: torch.Tensor) -> None:
        for index, part in enumerate(self.typed(mean)):
            if (beta := self._settings.momentum) > 0:
                momentum = self.typed(self._state["momentum"])[index]
                part.add_(momentum.mul_(beta).add_(part), alpha=beta)
            self.typed(self.shared)[index].add_(part, alpha=-self._settings.lr)

    def migrate(self) -> None:
        """A checkpoint of format 1 may have parameters of fp64 in fp32."""
        stored = FlatLayout(self.parameters, keeps_doubles=False)
        for name, vector in list(self._state.items()):
            if len(vector) not in (self.floats, stored.floats):
                raise ValueError("the checkpoint's fragments are of other parameters than these")
            if len(vector) != self.floats:
                self._state[name] = vector.new_zeros(self.floats)
                for index in range(len(self.parameters)):
                    self.slot(self._state[name], index).copy_(stored.slot(vector, index))

    def update_local(self, alpha: float) -> None:
        """Sets this replica's weights to the shared ones, keeping the part `alpha` of its own."""
        for index, parameter in enumerate(self.parameters):
            own, shared = _weights_of(parameter), self.slot(self.shared, index)
            own.copy_(torch.lerp(shared, own.to(shared.dtype), alpha) if alpha else shared)


def _weights_of(parameter: torch.Tensor) -> torch.Tensor:
    return as_real(local_part(parameter))


def cut(gradients: Gradients, settings: DiLoCo) -> list[list[torch.Tensor]]:
    parameters = gradients.parameters[::-1]
    if isinstance(settings.fragments, int):
        return _cut_evenly(parameters, settings.fragments)
    unclaimed = {id(p): name for p, name in zip(gradients.parameters, gradients.names, strict=True)}
    parts: list[list[torch.Tensor]] = [
        [p for p in module.parameters() if unclaimed.pop(id(p), None) is not None]
        for module in settings.fragments
    ]
    if unclaimed:
        raise ValueError(f"{unclaimed.popitem()[1]} is in no fragment, so it would never be synced")
    if not all(parts):
        raise ValueError("a fragment has no trained parameter of its own in the model")
    return parts


def _cut_evenly(parameters: list[torch.Tensor], count: int) -> list[list[torch.Tensor]]:
    if count > len(parameters):
        raise ValueError(f"{len(parameters)} parameters cannot make {count} fragments")
    parts: list[list[torch.Tensor]] = [[]]
    total, passed = sum(parameter.numel() for parameter in parameters), 0
    for index, parameter in enumerate(parameters):
        is_full = (passed + parameter.numel() / 2) * count > total * len(parts)
        is_needed = len(parameters) - index <= count - len(parts)
        if parts[-1] and len(parts) < count and (is_full or is_needed):
            parts.append([])
        parts[-1].append(parameter)
        passed += parameter.numel()
    return parts
