"""Meshes of hosts."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NoReturn

from roost import _core, config
from roost.actor._binding import parse_binding
from roost.actor._context import running_actor_id
from roost.actor._future import CallFuture, Ends, Future, in_background, resolved
from roost.actor._left_out import left_out
from roost.actor._pickling import dumps, pack
from roost.actor._proc_mesh import ProcMesh
from roost.actor._recipes import BootstrapCommand, default_bootstrap_cmd, template_recipe
from roost.actor._restart import Restart, policy_of
from roost.actor._runtime import Procs, process
from roost.actor._shape import Mesh, Point
from roost.actor._waiting import block


@dataclasses.dataclass
class Attachment:
    """What the process that attached some workers knows of them. Slices share it."""

    reached: Future[bool]
    procs: list[ProcMesh] = dataclasses.field(default_factory=list)
    released: bool = False


class HostMesh(Mesh):
    """Machines that can start procs."""

    def __init__(
        self, agents: Sequence[str], region: _core.Region, attachment: Attachment | None = None
    ) -> None:
        self._agents = agents
        self._region = region
        self._attachment = attachment
        self._python = ""
        self._as_worker = False  # Also on this host, procs get the environment of its worker.
        self._detached = False  # Its procs and their actors outlive their owner.
        self._despite_notice = False  # Its procs start on a host that is shutting down too.

    @property
    def initialized(self) -> Future[bool]:
        """Resolves when every worker has been reached."""
        return resolved(True) if self._attachment is None else self._attachment.reached

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Awaitable[None] | None] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None = None,
        *,
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        restart: Restart | None = None,
    ) -> ProcMesh:
        """Starts procs on each host and returns at once. The caller owns them.

        Args:
            per_host: the labels and sizes of the dimensions that each host adds.
            bootstrap: runs in each proc before any actor.
            name: what failures and output call the mesh.
            proc_bind: for each proc of a host, its `cpus`, `cpunodebind` or `membind`.
            bootstrap_command: the template's command, or a function that gives it for each proc.
            preload: modules to import once, in the template that the procs are forked from.
            env: variables to set before anything is imported.
            restart: restarts procs that die, and the actors that are spawned on them.
        """
        if self._attachment is not None and self._attachment.released:
            raise RuntimeError("this HostMesh has been stopped or shut down; attach again")
        if isinstance(preload, str):
            raise TypeError(f"preload takes a list of modules: [{preload!r}]")
        if not isinstance(per_host, Mapping | None):
            raise TypeError(f"per_host takes labelled sizes, such as {{'workers': {per_host!r}}}")
        if not (bootstrap is None or callable(bootstrap)):
            raise TypeError(f"bootstrap takes a function without arguments, not {bootstrap!r}")
        per_host = per_host or {}
        region = _core.Region.whole(
            [*self._region.labels, *per_host], [*self._region.sizes, *per_host.values()]
        )
        hosts = tuple(self._agents[rank] for rank in self._region.ranks())
        procs = Procs(_core.random_id(), hosts, len(region) // len(hosts))
        if proc_bind is not None and len(proc_bind) != procs.per_host:
            raise ValueError(f"proc_bind has {len(proc_bind)} entries for {procs.per_host} procs")
        bindings = [parse_binding(binding) for binding in proc_bind or [{}]]

        here, forwards = process(), config.get_global_config()["enable_log_forwarding"]
        mesh = ProcMesh(name or "procs", procs, region, self, restart, forwards)
        is_here = set(hosts) == {here.core.host} and not self._as_worker
        recipes = [
            template_recipe(command.with_env(env or {}), preload, is_here)
            for command in self._commands(bootstrap_command, mesh)
        ]
        settings = config.get_runtime_config()
        plan = (here.controller, mesh, settings, bindings, list(preload), dumps(bootstrap))
        body = pack((plan, []))
        if restart is not None:
            mesh._boot = (plan, [])
        output = here.controller.destination(_core.PROC_MAILBOX) if forwards else None
        to = mesh._addressed(_core.LetterKind.BOOT, mesh._name)
        mesh._detached = self._detached
        owner, policy = running_actor_id(), policy_of(restart)
        started = here.core.spawn(
            owner, to, body, policy, recipes, output, self._detached, self._despite_notice
        )
        mesh._started = CallFuture(here, started, None, (mesh._name, "bootstrap"), lambda _: True)
        if self._attachment is not None:
            self._attachment.procs.append(mesh)
        return mesh

    def _commands(
        self, given: BootstrapCommand | Callable[[Point], BootstrapCommand] | None, mesh: ProcMesh
    ) -> list[BootstrapCommand]:
        if given is None:
            return [dataclasses.replace(default_bootstrap_cmd(), program=self._python)]
        if callable(given):
            return [given(Point(rank, mesh.extent)) for rank in range(len(mesh))]
        return [given]

    def with_python_executable(self, python_executable: str) -> HostMesh:
        """The same hosts, whose procs run another Python. That needs the same version of Roost."""
        twin = copy.copy(self)
        twin._python = str(python_executable)
        return twin

    def stop(self) -> Future[None]:
        """Stops the procs that were spawned through this mesh. Its workers stay, for others."""
        return Ends(process(), self._release("stop"))

    def shutdown(self) -> Future[None]:
        """Stops those procs, and then the workers."""
        here, stopping = process(), self._release("shut down")

        def finish() -> None:
            block(Ends(here, stopping))
            block(Ends(here, [here.core.shut_down(list(self._agents))]))

        return in_background(finish)

    def _release(self, verb: str) -> list[_core.Call]:
        if self._attachment is None or len(self) != len(self._agents):
            raise RuntimeError(
                f"cannot {verb} a HostMesh that is a reference instead of owned: only the whole "
                "mesh can, in the process that attached its workers"
            )
        self._attachment.released = True
        core, grace = process().core, config._seconds("stop_actor_timeout")
        meshes, self._attachment.procs = self._attachment.procs, []
        return [core.stop_procs(mesh._destination(), "its hosts stop", grace) for mesh in meshes]

    def sync_workspace(self, *args: Any, **kwargs: Any) -> NoReturn:
        left_out("sync_workspace")

    async def __aenter__(self) -> HostMesh:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attachment": None}

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def this_host() -> HostMesh:
    """The machine that the caller runs on, as a mesh without dimensions."""
    return HostMesh([process().core.host], _core.Region.whole([], []))
