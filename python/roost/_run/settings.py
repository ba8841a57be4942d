"""The settings that are about the job rather than the model.

To add a flag, add a field here. It becomes a flag of `roost run` and `roost train`, a key of config
files and a field of the `run_started` event. Every process of the job has it in `plan.settings`.
If it decides the bits, name it in `_DECIDING` too.
"""

from __future__ import annotations

import math
import os
import sys
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import click

from roost._common.errors import InputError
from roost._common.options import Number, option
from roost._run.algorithms import DiLoCo, LocalSGD
from roost._run.drills import Drill, parse_drill
from roost._run.host_settings import HostSettings

# The beginnings of the names of those that alter the run, and so cannot change at a resume.
_DECIDING = ("procs_per_replica", "threads", "batch", "sync")
_OF_LOCAL_SGD = ("every", "quantize")


@dataclass(frozen=True)
class JobSettings(HostSettings):
    out: str | None = option(None, str, "The run folder.  [default: runs/DATE-TIME]", "DIR")
    replicas: int = option(4, Number(int, 1, 1024), "Whole copies of the model.")
    min_replicas: int = option(1, Number(int, 1), "Training pauses with fewer than this.")
    procs_per_replica: int = option(
        1,
        Number(int, 1, 1024),
        "Processes in a replica. Another number gives other final weights.",
        aliases=("--nproc-per-node", "--nproc_per_node"),
    )
    threads: int = option(
        1,
        Number(int, 1, 1024),
        "Math threads in a process. Another number gives other final weights.",
    )
    batch: str | None = option(
        None,
        click.Choice(["exact", "elastic"]),
        "A step sums all its shares, or those of whoever is there.  [default: exact]",
    )
    sync: str | None = option(
        None, click.Choice(["step", "localsgd", "diloco"]), "How replicas average.  [default: step]"
    )
    sync_every: int = option(DiLoCo.every, Number(int, 1), "Steps between syncs of a weight.")
    sync_fragments: int = option(1, Number(int, 1), "DiLoCo: parts of the model that sync in turn.")
    sync_delay: int = option(0, Number(int, 0), "DiLoCo: steps that a transfer may overlap.")
    sync_alpha: float = option(
        0.0,
        Number(float, 0, 1),
        "DiLoCo: the part of its own weights that a replica keeps at a sync.",
    )
    sync_lr: float = option(DiLoCo.lr, Number(float, 0), "DiLoCo: the outer step's learning rate.")
    sync_momentum: float = option(
        DiLoCo.momentum, Number(float, 0, 1), "DiLoCo: the outer step's momentum."
    )
    sync_quantize: bool = option(False, bool, "Transfer 8 bits for each weight at a sync.")
    checkpoint_every: int = option(100, Number(int, 0), "Steps between checkpoints; 0 is none.")
    keep_checkpoints: int = option(3, Number(int, 1), "How many of the newest are kept.")
    any_platform: bool = option(False, bool, "Resume on another torch, GPU or instruction set.")
    hash_every: int = option(100, Number(int, 0), "Steps between comparisons of the whole state.")
    max_restarts: int | None = option(
        None,
        Number(int, 0),
        "Give a replica up after this many.  [default: no limit]",
        aliases=("--max_restarts",),
    )
    silence_timeout: float = option(
        5.0, Number(float, 0.1), "Evict a replica after this long without a heartbeat.", "SECONDS"
    )
    hang_timeout: float = option(
        300.0,
        Number(float, 0.1),
        "Evict a replica that is still busy this long after another has finished the step.",
        "SECONDS",
    )
    tensorboard: bool = option(False, bool, "Write TensorBoard's files into the run folder.")
    inject: tuple[str, ...] = option(
        (), str, "A fault drill, such as kill:every=15s or freeze:step=40,replica=0.", "SPEC"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_shape()
        if self.min_replicas > self.replicas:
            raise InputError(
                f"--min-replicas {self.min_replicas} is more than --replicas {self.replicas}"
            )
        _ = self.drills
        if isinstance(self.method, DiLoCo) and self.batch == "exact":
            raise InputError("--batch exact needs --sync step")

    @property
    def ranks_per_host(self) -> int:
        return min(self.procs_per_replica, self.procs_per_host or self.procs_per_replica)

    @property
    def hosts_per_replica(self) -> int:
        return self.procs_per_replica // self.ranks_per_host

    @property
    def replicas_per_host(self) -> int:
        if self.is_local:
            return sys.maxsize
        if self.procs_per_host is not None:
            return self.procs_per_host // self.ranks_per_host
        return math.ceil(self.replicas / self.working_hosts) if self.hosts else 1

    @property
    def working_hosts(self) -> int:
        """All but the spares."""
        if self.hosts and self.procs_per_host is None:
            return min(len(self.addresses) - self.spares, self.replicas)
        return math.ceil(self.replicas / self.replicas_per_host) * self.hosts_per_replica

    def folder_name(self) -> str | None:
        """A SLURM job that is queued again must find its own folder."""
        job = os.environ.get("SLURM_JOB_ID", "")
        is_batch = self.on == "slurm" and job.isdecimal() and "SLURM_PTY_PORT" not in os.environ
        return f"runs/slurm-{job}" if self.out is None and is_batch else self.out

    def _check_shape(self) -> None:
        per_host, per_replica = self.procs_per_host, self.procs_per_replica
        if per_host is not None and max(per_host, per_replica) % min(per_host, per_replica):
            raise InputError(
                f"--procs-per-host {per_host} must divide --procs-per-replica {per_replica}, "
                "or be a multiple of it"
            )
        if self.hosts and len(self.addresses) < (
            needed := max(self.working_hosts, 1) + self.spares
        ):
            raise InputError(
                f"--hosts names {len(self.addresses)}, and the job needs {needed} hosts: "
                f"{needed - self.spares} for the replicas and {self.spares} as spares"
            )

    @cached_property
    def drills(self) -> list[Drill]:
        return [parse_drill(spec, self.replicas, self.procs_per_replica) for spec in self.inject]

    @cached_property
    def method(self) -> DiLoCo | str | None:
        given = {
            field.name.removeprefix("sync_"): getattr(self, field.name)
            for field in fields(self)
            if field.name.startswith("sync_") and getattr(self, field.name) != field.default
        }
        for name in given:
            if self.sync != "diloco" and not (self.sync == "localsgd" and name in _OF_LOCAL_SGD):
                either = "localsgd or " if name in _OF_LOCAL_SGD else ""
                raise InputError(f"--sync-{name} needs --sync {either}diloco")
        try:
            if self.sync in ("localsgd", "diloco"):
                return LocalSGD(**given) if self.sync == "localsgd" else DiLoCo(**given)
        except ValueError as error:
            raise InputError(f"--sync {self.sync}: {error}") from None
        return self.sync

    def deciding(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name.startswith(_DECIDING)}
