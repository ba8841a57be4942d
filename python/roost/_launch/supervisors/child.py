"""An actor in procs of its own, as its supervisor sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from roost import _core
from roost._common.gpus import Inventory
from roost._launch.plan import Plan
from roost.actor import Actor, ActorMesh, Future, HostMesh, MeshFailure, ProcMesh
from roost.actor._runtime import Procs, process

A = TypeVar("A", bound=Actor)

_WARM_UP_SECONDS = 600
# All that supervises comes from one warm template.
SUPERVISOR_MODULES = ("roost._launch.supervisors.job",)


def host_mesh(
    plan: Plan, addresses: Sequence[str], detached: bool = False, despite_notice: bool = False
) -> HostMesh:
    """Whoever spawns on it, like procs come from one template."""
    mesh = HostMesh(addresses, _core.Region.whole(["hosts"], [len(addresses)]))
    mesh._as_worker = plan.settings.detach or not plan.settings.is_local
    mesh._detached, mesh._despite_notice = detached, despite_notice
    return mesh


def start_trainers_template(plan: Plan, gpus: Inventory) -> None:
    """On this host. Its imports are most of the time that a replica takes to start."""
    hosts, template = host_mesh(plan, [process().core.host]), plan.trainer_template(gpus, slot=0)
    hosts.spawn_procs(name="warm-up", **template).stop(timeout=_WARM_UP_SECONDS)


@dataclass(frozen=True)
class Address:
    """All that another process needs to reach a child of one proc."""

    name: str
    host: str
    proc: int
    mailbox: int


class Child(Generic[A]):
    def __init__(self, name: str, procs: ProcMesh, actor: A) -> None:
        self.name, self.actor = name, actor
        self._procs = procs
        self._helpers = 0
        self._ping: Future[Any] | None = None

    @classmethod
    def spawn(
        cls, hosts: HostMesh, name: str, actor: type[A], *args: Any, **options: Any
    ) -> Child[A]:
        """The options are those of spawn_procs."""
        procs = hosts.spawn_procs(name=name, **options)
        return cls(name, procs, procs.spawn(name, actor, *args))

    @classmethod
    def at(cls, address: Address, actor: type[A]) -> Child[A]:
        """One that an earlier controller has spawned. Only `poll` tells of its end."""
        region = _core.Region.whole(["hosts"], [1])
        procs = ProcMesh(address.name, Procs(address.proc, (address.host,), 1), region, None)
        mesh: Any = ActorMesh(address.name, procs, actor)
        mesh._mailbox = address.mailbox
        return cls(address.name, procs, cast(A, mesh))

    @property
    def address(self) -> Address:
        mesh: Any = self.actor
        return Address(self.name, mesh._procs.hosts[0], mesh._procs.id, mesh._mailbox)

    def has_failed_in(self, failure: MeshFailure) -> bool:
        """A helper's exception counts too. Its process's death is told for the child itself."""
        is_of_helper = failure.mesh_name.startswith(f"{self.name}-helper-")
        return failure.mesh_name == self.name or (is_of_helper and not failure.proc_died)

    def poll(self, ping: Callable[[A], Future[Any]], afresh: bool = False) -> bool:
        """Whether the last ping has been answered. If so, or `afresh`, another is sent.

        Raises SupervisionError if it never will be.
        """
        has_answered = self._ping is not None and not afresh
        if self._ping is not None and not afresh:
            try:
                self._ping.get(timeout=0)
            except TimeoutError:
                return False
        self._ping = ping(self.actor)
        return has_answered

    def run_beside(self, helper: type[Actor], *args: Any) -> None:
        """Runs an actor's constructor in the child's procs. The child itself may be busy."""
        self._helpers += 1
        self._procs.spawn(f"{self.name}-helper-{self._helpers}", helper, *args)

    def stop(self, timeout: float = 0) -> Future[None]:
        return self._procs.stop(timeout=timeout)
