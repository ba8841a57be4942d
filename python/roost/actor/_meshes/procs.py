"""Meshes of hosts, and the meshes of procs that they spawn. Each leads to the other."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from roost import _core, config
from roost._common import plugins
from roost._common.timeouts import check_seconds
from roost.actor._meshes.actors import Actor, ActorMesh
from roost.actor._meshes.binding import parse_binding
from roost.actor._meshes.bootstrap import BootstrapCommand, default_bootstrap_cmd, template_spec
from roost.actor._meshes.restart import Restart, policy_of
from roost.actor._messaging.decorators import endpoints_of, is_async
from roost.actor._messaging.endpoint import check_arguments, parameters_of
from roost.actor._messaging.extension import extension, loaded_extension
from roost.actor._messaging.future import AllDone, CallFuture, Future, in_background, resolved
from roost.actor._messaging.sending import RemoteMesh, call, wait_for_credit
from roost.actor._output import redirect_output
from roost.actor._runtime import Proc, Procs, process, running, running_actor_id
from roost.actor._serialization.bodies import dumps, pack, unpack
from roost.actor._shape import NO_DIMENSIONS, Mesh, Point
from roost.actor._waiting import block
from roost.config import duration_of

A = TypeVar("A", bound=Actor)
R = TypeVar("R")


@dataclasses.dataclass
class Attachment:
    """What the process that attached some workers knows of them. Slices of their mesh share it."""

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
            per_host: The labels and sizes of the dimensions that each host adds.
            bootstrap: A function that runs in each proc before any actor.
            name: What failures and output call the mesh.
            proc_bind: For each proc of a host, its `cpus`, `cpunodebind` or `membind`.
            bootstrap_command: The template's command, or a function that gives it for each proc.
            preload: Modules to import once, in the template that the procs are forked from.
            env: Variables to set before anything is imported.
            restart: The policy for procs that die, and for the actors that are spawned on them.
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
        templates = [
            template_spec(command.with_env(env or {}), preload, is_here)
            for command in self._commands(bootstrap_command, mesh)
        ]
        settings = config.get_runtime_config()
        plan = (here.controller, mesh, settings, bindings, list(preload), dumps(bootstrap))
        body = pack((plan, []))
        if restart is not None:
            mesh._boot = (plan, [])
        output = here.controller.destination(_core.PROC_MAILBOX) if forwards else None
        to = mesh._recipient(_core.MessageKind.BOOT, mesh._name)
        mesh._detached = self._detached
        owner, policy = running_actor_id(), policy_of(restart)
        started = here.core.spawn(
            owner, to, body, policy, templates, output, self._detached, self._despite_notice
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
        """Gives the same hosts, with another Python for their procs.

        That Python needs the same version of Roost.
        """
        copied = copy.copy(self)
        copied._python = str(python_executable)
        return copied

    def stop(self) -> Future[None]:
        """Stops the procs that were spawned through this mesh. Its workers stay, for others."""
        return AllDone(process(), self._release("stop"))

    def shutdown(self) -> Future[None]:
        """Stops the procs that were spawned through this mesh, and then its workers."""
        here, stopping = process(), self._release("shut down")

        def finish() -> None:
            block(AllDone(here, stopping))
            block(AllDone(here, [here.core.shut_down(list(self._agents))]))

        return in_background(finish)

    def _release(self, verb: str) -> list[_core.Call]:
        if self._attachment is None or len(self) != len(self._agents):
            raise RuntimeError(
                f"cannot {verb} a HostMesh that is a reference instead of owned: only the whole "
                "mesh can, in the process that attached its workers"
            )
        self._attachment.released = True
        core, grace = process().core, duration_of("stop_actor_timeout")
        meshes, self._attachment.procs = self._attachment.procs, []
        return [core.stop_procs(mesh._destination(), "its hosts stop", grace) for mesh in meshes]

    sync_workspace = plugins.Method("monarch")
    """Raises NotImplementedError, since Roost does not have this feature of Monarch's."""

    async def __aenter__(self) -> HostMesh:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attachment": None}

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def this_host() -> HostMesh:
    """Gives the machine that the caller runs on, as a mesh without dimensions."""
    return HostMesh([process().core.host], NO_DIMENSIONS)


class ProcMesh(RemoteMesh):
    """Processes that can hold actors."""

    def __init__(
        self,
        name: str,
        procs: Procs,
        region: _core.Region,
        hosts: HostMesh | None,
        restart: Restart | None = None,
        forwards_output: bool = False,
    ) -> None:
        super().__init__(name, procs, region, _core.PROC_MAILBOX)
        self._hosts = hosts
        self._restart = restart
        self._forwards_output = forwards_output
        self._detached = False
        # The owner of procs that restart keeps how they boot, and the tasks that follow that.
        self._boot: tuple[Any, list[tuple[set[int], Callable[[], object]]]] | None = None

    @property
    def host_mesh(self) -> HostMesh:
        """The hosts that the whole mesh was spawned on."""
        return self._hosts or HostMesh(self._procs.hosts, NO_DIMENSIONS)

    def spawn(self, name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Starts `cls(*args, **kwargs)` on each proc. The caller owns the actors.

        Returns an ActorMesh that can be used at once. It is typed as `cls` for editors.
        """
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"{cls!r} must subclass roost.actor.Actor")
        is_async(cls)
        mesh = ActorMesh(name, self, cls)
        mesh._restart = self._restart
        if taken := sorted(endpoints_of(cls).keys() & {*dir(ActorMesh), *vars(mesh)}):
            raise ValueError(f"the endpoint {taken[0]!r} is named like an attribute of meshes")
        if cls.__init__ is not object.__init__:
            check_arguments(parameters_of(cls.__init__), cls.__name__, (None, *args), kwargs)
        elif args or kwargs:
            raise TypeError(f"{cls.__name__}() takes no arguments")

        here, current = process(), running.get()
        owner = here.root if current is None else current[0]
        body = pack((owner.actor_id, cls, args, kwargs))
        wait_for_credit(here, self._recipient(_core.MessageKind.SPAWN, name), self._name)
        to = mesh._recipient(_core.MessageKind.SPAWN, name)
        started = here.core.spawn(
            owner._id, to, body, policy_of(self._restart), [], None, self._detached
        )
        mesh._started = CallFuture(here, started, None, (name, "__init__"), lambda bodies: True)
        return cast(A, mesh)

    def activate(self) -> AbstractContextManager[None]:
        """Gives a context in which torch's operations run on each of these procs.

        This process then has only the tensors' shapes.
        """
        return extension().activate(self)

    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """Gives a distributed scalar with each proc's position along one dimension.

        Several dimensions are counted as one.
        """
        return extension().rank_tensor(self, dim)

    def rank_tensors(self) -> dict[str, Any]:
        """Gives the `rank_tensor` of each dimension, by its label."""
        return {label: self.rank_tensor(label) for label in self.extent}

    def with_restart(self, restart: Restart | None) -> ProcMesh:
        """Gives the same procs, with another policy for the actors spawned through the result."""
        policy_of(restart)
        copied = copy.copy(self)
        copied._restart = restart
        return copied

    def stop(
        self, reason: str = "stopped by its owner", *, timeout: float | None = None
    ) -> Future[None]:
        """Ends the procs once their actors are idle.

        Args:
            reason: What later callers are told.
            timeout: The seconds after which the procs are killed; by default `stop_actor_timeout`.
        """
        here = process()
        timeout = duration_of("stop_actor_timeout") if timeout is None else check_seconds(timeout)
        if self._procs.id == here.core.mesh and len(self) == 1:
            raise ValueError("a proc cannot stop itself; its owner can")
        if self._procs.id == here.controller.mesh:
            raise ValueError("the controller's own process cannot be stopped")
        if len(self) != self._procs.size:
            raise ValueError("a slice of a proc mesh cannot be stopped; stop the whole mesh")
        added = loaded_extension()
        if added is None or not added.has_work_on(self._procs.id):
            return AllDone(here, [here.core.stop_procs(self._destination(), reason, timeout)])
        deadline = time.monotonic() + timeout

        def finish_and_stop() -> None:
            added.finish_work(self._procs.id, timeout)
            self.stop(reason, timeout=max(deadline - time.monotonic(), 0)).get()

        return in_background(finish_and_stop)

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Chooses where the procs' output goes, and the level of their root logger.

        Args:
            stream_to_client: Sends it to the controller, and not to the streams of their hosts.
            aggregate_window_sec: For how long lines are held to be merged. None merges nothing.
            level: The level of each proc's root logger.
        """
        if not 0 <= level <= 255:
            raise ValueError(f"Invalid logging level: {level}; it is from 0 to 255")
        window = check_seconds(aggregate_window_sec or 0, "the window")
        if stream_to_client and not self._forwards_output:
            warnings.warn("these procs were spawned without enable_log_forwarding", stacklevel=2)
        await on_controller(functools.partial(_set_window, self._procs.id, window))
        await self._set_up(functools.partial(_set_logging, stream_to_client, level))

    def _set_up(self, task: Callable[[], object]) -> Future[object]:
        """Runs a task in each proc. If the owner asks, it runs again after each restart."""
        here = process()
        if self._boot is not None:
            self._boot[1].append((set(self._region.ranks()), task))
            here.core.replace_boot(self._procs.id, pack(self._boot))
        return self._run(task)

    def _run(self, task: Callable[[], R]) -> Future[R]:
        """Runs a short task in each proc, outside any actor, and gives the first one's result."""
        here, to = process(), self._recipient(_core.MessageKind.TASK, "setup")
        started = call(here, to, self._name, pack(task), _core.Gather.MERGED)
        return CallFuture(here, started, None, (self._name, "setup"), lambda all: unpack(all[0]))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_boot": None}

    sync_workspace = plugins.Method("monarch")
    """Raises NotImplementedError, since Roost does not have this feature of Monarch's."""

    async def __aenter__(self) -> ProcMesh:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()


def controller_mesh(controller: Proc) -> ProcMesh:
    procs = Procs(controller.mesh, (controller.host,), 1)
    return ProcMesh("controller", procs, NO_DIMENSIONS, None)


def on_controller(task: Callable[[], R]) -> Future[R]:
    """Runs a short task in the controller's process, outside any actor."""
    return controller_mesh(process().controller)._run(task)


def _set_logging(to_controller: bool, level: int) -> None:
    logging.basicConfig()
    logging.getLogger().setLevel(level)
    if process().agent is None:
        redirect_output(to_controller)


def _set_window(mesh: int, seconds: float) -> None:
    output = process().output
    assert output is not None
    output.reader.set_window(mesh, seconds)
