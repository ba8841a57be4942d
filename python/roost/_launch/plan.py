"""All that the processes of a job need to know. It is made once, and handed down."""

from __future__ import annotations

import math
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from roost import _core
from roost._common.gpus import Inventory, take_inventory
from roost._run.membership import Checkpoints, Directions, Rerun, new_run_id
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost._run.snapshot import Snapshot
from roost._run.store import FolderStore

_TICKS_PER_SILENCE_TIMEOUT = 5
_LEAST_WRITE_SECONDS = 600
_MOST_REPLICAS_PER_HOST = 2**31


@dataclass(frozen=True)
class Program:
    """What each trainer runs."""

    entry: str
    """A function, as `module:name`."""
    arguments: tuple[object, ...]
    """Of that function. A detached job stores them, so `roost._run.records` must take them."""
    preload: tuple[str, ...] = ()
    """Imported once, in the warm template, rather than at each restart. Torch always is."""
    quiet: bool = False
    """Its output goes to the run folder's logs, and the terminal shows the progress."""
    total_steps: int | None = None
    weight_unit: str | None = None
    """What a share's weight counts, if that is known."""
    saves_model: bool = False
    """The job has not finished unless the run folder then has its model."""
    uses_process_group: bool = True
    inputs: tuple[Path, ...] = ()
    """Files and flat folders, copied to the hosts that lack them. See `on_this_host`."""
    may_use_gpus: bool = True
    code: Snapshot | None = None

    def run(self) -> None:
        pkgutil.resolve_name(self.entry)(*self.arguments)

    def find_gpus(self) -> Inventory:
        return take_inventory() if self.may_use_gpus else Inventory()

    def inputs_by_key(self) -> dict[str, Path]:
        """The keys under which the controller serves them."""
        return {f"inputs/{number}/{path.name}": path for number, path in enumerate(self.inputs)}


@dataclass(frozen=True)
class Plan:
    run_id: str
    settings: JobSettings
    program: Program
    root: Path
    """Of the run folder, as the controller sees it."""
    has_trained: bool = False
    """In an earlier launch."""
    rerun: Rerun | None = None
    fingerprints: Sequence[Mapping[str, str] | None] = ()
    """Of the program's inputs, by which a host knows whether it has them."""
    owner_file: str = field(default_factory=lambda: f"work/owner-{new_run_id()}")
    """It is in the run folder until another job takes that over."""
    directory: Path = field(default_factory=Path.cwd)
    hash_seed: str = field(default_factory=lambda: os.environ.get("PYTHONHASHSEED") or "0")

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.root))

    def folder_store(self) -> FolderStore:
        """It refuses to write once another job has taken the folder over."""
        return FolderStore(self.root, self.owner_file)

    def directions(self, checkpoints: Path) -> Directions:
        settings = self.settings
        return Directions(
            batch=settings.batch,
            sync=settings.method,
            checkpoints=Checkpoints(
                checkpoints,
                settings.checkpoint_every,
                settings.keep_checkpoints,
                settings.any_platform,
            ),
            must_resume=self.has_trained,
            hash_every=settings.hash_every,
            rerun=self.rerun,
        )

    def recovery_settings(self) -> _core.RecoverySettings:
        given, made = self.settings, _core.RecoverySettings()
        made.replicas, made.working_hosts = given.replicas, given.working_hosts
        made.replicas_per_host = min(given.replicas_per_host, _MOST_REPLICAS_PER_HOST)
        made.hosts_per_replica, made.ranks_per_host = given.hosts_per_replica, given.ranks_per_host
        made.is_local, made.is_detached = given.is_local, given.detach
        made.max_restarts = given.max_restarts and min(given.max_restarts, 2**31)
        made.tick, made.write_timeout = self.tick_seconds, self.write_seconds
        made.silence_timeout, made.hang_timeout = given.silence_timeout, given.hang_timeout
        made.host_timeout = given.host_timeout
        return made

    def trainer_template(self, gpus: Inventory, slot: int) -> dict[str, Any]:
        """The arguments of spawn_procs that choose it, for that slot of a host with these GPUs."""
        settings, program = self.settings, self.program
        env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(settings.threads))
        # Or the order of a set of names, and so of sums, would differ between hosts and resumes.
        env["PYTHONHASHSEED"] = self.hash_seed
        if min(settings.replicas, settings.replicas_per_host) > 1 or slot > 0:
            env |= gpus.variables_for(slot, settings.ranks_per_host)
        preload = [
            "roost._launch.supervisors.trainer",
            "roost.ft",
            "roost.ft._checkpoints.checkpointer",
            "torch._dynamo",  # An optimizer's first step imports it.
            *(["torch.distributed.fsdp"] if settings.procs_per_replica > 1 else []),
            program.entry.partition(":")[0],
            *program.preload,
        ]
        return {"preload": preload, "env": env}

    @property
    def write_seconds(self) -> float:
        """How long anything waits for a checkpoint that is being written."""
        return max(self.settings.hang_timeout, _LEAST_WRITE_SECONDS)

    @property
    def tick_seconds(self) -> float:
        return min(max(self.settings.silence_timeout, 1) / _TICKS_PER_SILENCE_TIMEOUT, 1)

    def ticks_in(self, seconds: float) -> int:
        """Silence is counted in ticks, so that time for which a watcher was stopped is not."""
        return math.ceil(max(seconds, 1) / self.tick_seconds)
