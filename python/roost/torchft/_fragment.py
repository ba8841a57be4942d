"""A part of a model that DiLoCo syncs at one time, with its global weights."""

from __future__ import annotations

from typing import Any

import torch

from roost.ft._tensors import local_part, shaped_like
from roost.torchft._buckets import Buckets


class Fragment:
    def __init__(
        self, module: torch.nn.Module, outer: torch.optim.Optimizer, home: torch.device, pins: bool
    ) -> None:
        self._module = module
        self._outer = outer
        self._shared: dict[str, torch.Tensor] = {}
        for name, parameter in module.named_parameters():
            copy = local_part(parameter).to(home, copy=True)
            pinned = pins and parameter.is_cuda and copy.is_cpu
            self._shared[name] = copy.pin_memory() if pinned else copy

    def state_dict(self) -> dict[str, Any]:
        # As DTensors, since a joiner knows only the device meshes that its own state mentions.
        shared = {n: shaped_like(p, self._shared[n]) for n, p in self._module.named_parameters()}
        return {"original_parameters": shared, "outer_optimizer": self._outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, shared in self._shared.items():
            shared.copy_(local_part(state["original_parameters"][name]))
        self._outer.load_state_dict(state["outer_optimizer"])

    def drift(self, cap_bytes: int) -> Buckets:
        """The global weights less the live ones."""
        pairs = self._pairs()
        buckets = Buckets([live for live, _ in pairs], cap_bytes)
        for (live, shared), drift in zip(pairs, buckets.tensors, strict=True):
            drift.copy_(shared).sub_(live)
        return buckets

    def live_weights(self) -> list[torch.Tensor]:
        return [live.clone() for live, _ in self._pairs()]

    def reset(self) -> None:
        """Also clears the gradients, of which an optimizer that fragments share must see none."""
        for live, shared in self._pairs():
            live.copy_(shared)
        self._outer.zero_grad()

    def step(self, gradients: list[torch.Tensor]) -> None:
        for parameter, gradient in zip(self._module.parameters(), gradients, strict=True):
            if parameter.requires_grad:
                parameter.grad = shaped_like(parameter, gradient)
        self._outer.step()
        self._module.zero_grad()
        for live, shared in self._pairs():
            shared.copy_(live)

    def blend(self, weights: list[torch.Tensor], alpha: float) -> None:
        for (live, _), weight in zip(self._pairs(), weights, strict=True):
            live.lerp_(weight, alpha)

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(local_part(p), self._shared[name]) for name, p in self._module.named_parameters()]
