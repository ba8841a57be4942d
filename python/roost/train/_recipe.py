"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._training.config import TrainerConfig
from roost.train._training.main import run_trainer


class Recipe(TrainerConfig):
    def train(self) -> None:
        run_trainer(self)
