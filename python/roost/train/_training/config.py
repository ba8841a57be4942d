"""What the controller works out and sends to every trainer."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from roost.train._dataset.cache import TokenFile
from roost.train._models.sources import ModelSource
from roost.train._settings import TrainSettings


@dataclass(frozen=True)
class TrainerConfig:
    """Its paths are the controller's. A trainer finds its own copies with `on_this_host`."""

    settings: TrainSettings
    procs: int
    """The number of procs in each replica."""
    syncs_every_step: bool
    lr: float
    warmup: int
    model: ModelSource
    tokenizer: Path | None
    tokens: TokenFile
    validation: TokenFile | None
    held_out: int
    """The number of sequences that are held out: of `validation`, or without it, of `tokens`."""
    scratch: Path
    output: Path

    @property
    def is_deterministic(self) -> bool:
        return self.syncs_every_step and not self.settings.fast_kernels

    def inputs(self) -> tuple[Path, ...]:
        """Returns the files and folders that must be copied to a host that lacks them."""
        validation = self.validation and self.validation.path
        paths = self.tokens.path, validation, self.model.origin, self.tokenizer
        return tuple(dict.fromkeys(path.absolute() for path in paths if isinstance(path, Path)))
