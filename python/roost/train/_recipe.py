"""What the controller has worked out for the trainers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from roost._launch.site import on_this_host
from roost.train._cache import Tokens
from roost.train._settings import TrainSettings
from roost.train._sources import ModelSource


@dataclass(frozen=True)
class Recipe:
    settings: TrainSettings
    procs: int
    syncs_every_step: bool
    lr: float
    warmup: int
    model: ModelSource
    tokenizer: Path | None
    tokens: Tokens
    held_out: int
    scratch: Path
    output: Path
    validation: Tokens | None = None
    """If there is such a split, the sequences that are held out come from it."""

    def inputs(self) -> tuple[Path, ...]:
        paths = (
            self.tokens.path,
            self.validation and self.validation.path,
            self.model.origin,
            self.tokenizer,
        )
        return tuple(dict.fromkeys(path.absolute() for path in paths if isinstance(path, Path)))

    def train(self) -> None:
        """Runs in a trainer. Only there is torch imported."""
        from roost.train._trainer import train

        origin = self.model.origin
        train(
            replace(
                self,
                model=replace(
                    self.model, origin=on_this_host(origin) if isinstance(origin, Path) else origin
                ),
                tokenizer=self.tokenizer and on_this_host(self.tokenizer),
                tokens=replace(self.tokens, path=on_this_host(self.tokens.path)),
                validation=self.validation
                and replace(self.validation, path=on_this_host(self.validation.path)),
                scratch=on_this_host(self.scratch),
                output=on_this_host(self.output),
            )
        )
