"""The settings that say where a job runs."""

from __future__ import annotations

from dataclasses import dataclass

import click

from roost._launch.options import Number, option


@dataclass(frozen=True)
class Whereabouts:
    on: str = option(
        "local", click.Choice(["local", "slurm", "kubernetes", "skypilot"]), "Where the job runs."
    )
    hosts: tuple[str, ...] = option(
        (), str, "Machines that run `roost host`, with commas between them.", "HOST[:PORT],..."
    )
    procs_per_host: int | None = option(
        None, Number(int, 1), "Trainer processes on each host.  [default: one replica's]"
    )
    spares: int = option(0, Number(int, 0, 1024), "Hosts that stand by for one that fails.")
    interface: str | None = option(
        None, str, "The hosts' network interface for gradients and healing.", "NAME"
    )
    detach: bool = option(False, bool, "Go on if this command dies; see `roost attach`.")
    dry_run: bool = option(False, bool, "Print what would be submitted, and stop.")
    start_timeout: float = option(
        86400.0, Number(float, 0.1), "How long a scheduler may take to start the hosts.", "SECONDS"
    )
    host_timeout: float = option(
        30.0, Number(float, 0.1), "A host that is silent for this long is lost.", "SECONDS"
    )
    sbatch: tuple[str, ...] = option(
        (), str, "SLURM: an option for sbatch, such as --sbatch=--time=4:00:00.", "OPTION"
    )
    image: str | None = option(None, str, "Kubernetes: an image that has Roost.", "NAME")
    namespace: str | None = option(None, str, "Kubernetes: where the pods go.", "NAME")
    resource: tuple[str, ...] = option(
        (), str, "Kubernetes: for each pod, such as nvidia.com/gpu=8.", "NAME=AMOUNT"
    )
    pod_template: str | None = option(
        None, str, "Kubernetes: a pod, or a pod template, to start from.", "FILE.yaml"
    )
    sky_task: str | None = option(
        None, str, "SkyPilot: a task with the resources, set-up and mounts.", "FILE.yaml"
    )
