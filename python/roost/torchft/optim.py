"""An optimizer that drives a Manager."""

from __future__ import annotations

from typing import Any

import torch

from roost.torchft.manager import Manager

__all__ = ["OptimizerWrapper"]


class OptimizerWrapper(torch.optim.Optimizer):
    """`zero_grad` begins a step, and `step` applies it only if it is committed."""

    def __init__(self, manager: Manager, optim: torch.optim.Optimizer) -> None:
        # Not the base's constructor: all state is the wrapped optimizer's.
        self.manager = manager
        self.optim = optim

    def __getattr__(self, name: str) -> Any:
        """For `param_groups`, `state`, `defaults` and the hooks."""
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.manager.start_quorum()
        self.optim.zero_grad(set_to_none)

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("a step that may not be committed cannot take a closure")
        if self.manager.should_commit():
            self.optim.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)
