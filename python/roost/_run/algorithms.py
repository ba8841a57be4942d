"""The settings of the ways in which replicas average less often than at every step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DiLoCo:
    """Replicas train apart, and an outer Nesterov step follows the mean of their progress.

    Args:
        every: steps between two syncs of the same weights.
        fragments: into how many parts the model is cut, or those parts. They sync in turn.
        delay: steps for which a fragment's transfer overlaps with training.
        alpha: how much of its own weights a replica keeps at a sync.
        lr: the learning rate of the outer step.
        momentum: the momentum of the outer step.
        quantize: transfer 8 bits for each weight.
    """

    every: int = 100
    fragments: int | Sequence[torch.nn.Module] = 1
    delay: int = 0
    alpha: float = 0.0
    lr: float = 0.7
    momentum: float = 0.9
    quantize: bool = False

    def __post_init__(self) -> None:
        count = self._fragment_count
        if not all(isinstance(number, int) for number in (self.every, self.delay)):
            raise ValueError("every and delay must be whole numbers of steps")
        if count < 1 or self.every < 1 or self.every % count:
            raise ValueError(
                f"the {self.every} steps between syncs must be a positive multiple of the "
                f"{count} fragments"
            )
        if not 0 <= self.delay < self._period:
            raise ValueError(f"the delay must be from 0 to {self._period - 1}, not {self.delay}")
        if not (0 <= self.alpha <= 1 and 0 <= self.momentum < 1 and 0 <= self.lr < math.inf):
            raise ValueError("alpha must be from 0 to 1, momentum below 1, and none negative")

    @property
    def _fragment_count(self) -> int:
        return self.fragments if isinstance(self.fragments, int) else len(self.fragments)

    @property
    def _period(self) -> int:
        """Steps from one fragment's sync to the next one's."""
        return self.every // self._fragment_count


class LocalSGD(DiLoCo):
    """Replicas train apart, and average their weights every so many steps."""

    def __init__(self, every: int = 100, quantize: bool = False) -> None:
        super().__init__(every, lr=1.0, momentum=0.0, quantize=quantize)
