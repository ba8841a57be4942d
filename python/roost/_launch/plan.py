"""All that the actors of a job need to know."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roost._common.gpus import Inventory, take_inventory
from roost._run.membership import Directions
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost._run.snapshot import Snapshot

_CHECKS_PER_SILENCE_TIMEOUT = 5


@dataclass(frozen=True)
class Program:
    """What each trainer runs."""

    main: Callable[[], object]
    preload: tuple[str, ...]
    """Imported once, in the warm template, rather than at each restart."""
    quiet: bool
    """Its output goes to the run folder's logs, and the terminal shows the progress."""
    meets: bool = True
    """It may call init_process_group, and so needs a store to meet at."""
    inputs: tuple[Path, ...] = ()
    """Files and flat folders, copied to the hosts that lack them. See `site.on_this_host`."""
    may_use_gpus: bool = True
    code: Snapshot | None = None

    def find_gpus(self) -> Inventory:
        return take_inventory() if self.may_use_gpus else Inventory()


@dataclass(frozen=True)
class Plan:
    run_id: str
    settings: JobSettings
    program: Program
    directions: Directions
    folder: RunFolder
    """As the controller sees it."""
    directory: Path
    hash_seed: str = field(default_factory=lambda: os.environ.get("PYTHONHASHSEED") or "0")

    def trainer_template(self, gpus: Inventory, slot: int) -> dict[str, Any]:
        """The arguments of spawn_procs that choose it, for that slot of a host with these GPUs."""
        threads = str(self.settings.threads)
        env = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        # Or the order of a set of names, and so of sums, would differ between hosts and resumes.
        env["PYTHONHASHSEED"] = self.hash_seed
        if min(self.settings.replicas, self.settings.replicas_per_host) > 1 or slot > 0:
            env |= gpus.variables_for(slot, self.settings.ranks_per_host)
        return {
            "preload": ("roost._launch.supervisors.replica_actor", *self.program.preload),
            "env": env,
        }

    @property
    def check_seconds(self) -> float:
        return min(max(self.settings.silence_timeout, 1) / _CHECKS_PER_SILENCE_TIMEOUT, 1)

    def checks_in(self, seconds: float) -> int:
        """Silence is counted in checks, so that time for which a watcher was stopped is not."""
        return math.ceil(max(seconds, 1) / self.check_seconds)
