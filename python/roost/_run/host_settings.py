"""The settings that say where a job runs."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import click

from roost._common.addresses import listed_hosts
from roost._common.errors import InputError
from roost._common.options import Number, option

_SCHEDULER_OF = {
    "sbatch": "slurm",
    **dict.fromkeys(("image", "namespace", "resource", "pod_template"), "kubernetes"),
    "sky_task": "skypilot",
}
_OF_SEVERAL_HOSTS = ("procs_per_host", "spares", "interface")


@dataclass(frozen=True)
class HostSettings:
    on: str = option(
        "local", click.Choice(["local", "slurm", "kubernetes", "skypilot"]), "Where the job runs."
    )
    hosts: tuple[str, ...] = option(
        (), str, "Machines that run `roost host`, with commas between them.", "HOST[:PORT],..."
    )
    procs_per_host: int | None = option(
        None,
        Number(int, 1),
        "Trainer processes on each host.  [default: one replica's, or an even spread over --hosts]",
    )
    spares: int = option(0, Number(int, 0, 1024), "Hosts that stand by for one that fails.")
    interface: str | None = option(
        None, str, "The hosts' network interface for gradients and healing.", "NAME"
    )
    detach: bool = option(False, bool, "Go on if this command dies; see `roost attach`.")
    dry_run: bool = option(False, bool, "Print the plan, and what would be submitted.")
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

    def __post_init__(self) -> None:
        if self.hosts and self.on != "local":
            raise InputError(f"give either --hosts or --on {self.on}")
        if self.hosts:
            _ = self.addresses
        for field in fields(self):
            if getattr(self, field.name) == field.default:
                continue
            flag = "--" + field.name.replace("_", "-")
            if _SCHEDULER_OF.get(field.name, self.on) != self.on:
                raise InputError(f"{flag} needs --on {_SCHEDULER_OF[field.name]}")
            if field.name in _OF_SEVERAL_HOSTS and self.is_local:
                raise InputError(f"{flag} needs --hosts, or --on a scheduler")

    @property
    def is_local(self) -> bool:
        return self.on == "local" and not self.hosts

    @cached_property
    def addresses(self) -> list[str]:
        try:
            return listed_hosts(self.hosts)
        except ValueError as error:
            raise InputError(f"--hosts: {error}") from None
