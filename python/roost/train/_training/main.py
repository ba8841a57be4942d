"""A trainer's entry point, which the controller can pickle without importing torch."""

from __future__ import annotations

from roost.train._training.config import TrainerConfig


def run_trainer(config: TrainerConfig) -> None:
    from roost.train._training.loop import train

    train(config)
