"""The settings that are about the job rather than the model."""

from __future__ import annotations

from dataclasses import dataclass

import click

from roost._launch.drills import Drill
from roost._launch.options import InputError, Number, option


@dataclass(frozen=True)
class JobSettings:
    out: str | None = option(None, str, "The run folder.  [default: runs/DATE-TIME]", "DIR")
    replicas: int = option(4, Number(int, 1, 1024), "Whole copies of the model.")
    min_replicas: int = option(1, Number(int, 1), "Training pauses with fewer than this.")
    procs_per_replica: int = option(1, Number(int, 1, 1), "Processes in a replica.")
    threads: int = option(1, Number(int, 1, 1024), "Math threads in a proc. Decides the bits.")
    batch: str = option("exact", click.Choice(["exact"]), "Every step sums all its shares.")
    sync: str = option("step", click.Choice(["step"]), "Replicas average at every step.")
    checkpoint_every: int = option(0, Number(int, 0, 0), "Steps between checkpoints; 0 is none.")
    silence_timeout: float = option(
        5.0, Number(float, 0.1), "Evict a replica after this long without a heartbeat.", "SECONDS"
    )
    hang_timeout: float = option(
        300.0, Number(float, 0.1), "Evict a replica this long after another is done.", "SECONDS"
    )
    inject: tuple[str, ...] = option(
        (), str, "A fault drill, such as kill:every=15s or freeze:step=40,replica=0.", "SPEC"
    )
    on: str = option("local", click.Choice(["local"]), "Where the job runs.")

    def __post_init__(self) -> None:
        if self.min_replicas > self.replicas:
            raise InputError(
                f"--min-replicas {self.min_replicas} is more than --replicas {self.replicas}"
            )
        self.drills()

    def drills(self) -> list[Drill]:
        return [Drill.parse(spec, self.replicas) for spec in self.inject]
