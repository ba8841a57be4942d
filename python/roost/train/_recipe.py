"""What the controller has worked out for the trainers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from roost.train._settings import TrainSettings
from roost.train._sources import ModelSource


@dataclass(frozen=True)
class Recipe:
    settings: TrainSettings
    procs: int
    lr: float
    warmup: int
    model: ModelSource
    tokenizer: Path | None
    tokens: Path
    token_dtype: str
    scratch: Path
    output: Path

    def train(self) -> None:
        """Runs in a trainer. Only there is torch imported."""
        from roost.train._trainer import train

        train(self)
