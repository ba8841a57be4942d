"""Meshes of hosts and of procs."""

from __future__ import annotations

import inspect
import json
import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from roost import _core
from roost.actor._actor import Actor, ActorMesh, RemoteMesh
from roost.actor._endpoint import check_arguments, endpoints_of, is_async
from roost.actor._future import Future, when_answered, when_returned
from roost.actor._pickling import dumps
from roost.actor._runtime import Procs, make_recipe, process
from roost.actor._shape import Mesh

A = TypeVar("A", bound=Actor)

# The search path comes first, so that the proc finds Roost, and all else, where its spawner did.
_TEMPLATE_PROGRAM = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ['ROOST_SYS_PATH']); "
    "from roost.actor._template import main; main()"
)


class ProcMesh(RemoteMesh):
    """Processes that can hold actors."""

    def spawn(self, name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Starts `cls(*args, **kwargs)` on each proc. The caller owns the actors.

        Returns an ActorMesh that can be used at once. It is typed as `cls` for editors.
        """
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"{cls!r} must be a subclass of roost.actor.Actor")
        is_async(cls)
        mesh = ActorMesh(name, self._procs, self._region, cls)
        if taken := sorted(endpoints_of(cls).keys() & set(dir(mesh))):
            raise ValueError(f"the endpoint {taken[0]!r} is named like an attribute of meshes")
        if cls.__init__ is not object.__init__:
            check_arguments(inspect.signature(cls.__init__), cls.__name__, args, kwargs)
        elif args or kwargs:
            raise TypeError(f"{cls.__name__}() takes no arguments")

        body = dumps((name, self.extent, cls, args, kwargs))
        here = process()
        here.wait_for_credit(self._destination(), self._name)
        call = here.core.spawn_actors(here.owner, name, mesh._destination(), body)
        mesh._started = when_returned(call, name, "__init__", lambda bodies: True)
        return cast(A, mesh)

    def stop(self, reason: str = "stopped by its owner", *, timeout: float = 10) -> Future[None]:
        """Ends the procs once their actors are idle, and kills them after `timeout` seconds."""
        here = process()
        if self._procs.id == here.core.mesh and len(self) == 1:
            raise ValueError("a proc cannot stop itself; its owner can")
        if len(self) != len(self._procs.hosts) * self._procs.per_host:
            raise ValueError("a slice of a proc mesh cannot be stopped; stop the whole mesh")
        call = here.core.stop_procs(self._destination(), reason.encode(), timeout)
        return when_answered(call, lambda answers: None)


class HostMesh(Mesh):
    """Machines that can start procs."""

    def __init__(self, agents: Sequence[str], region: _core.Region) -> None:
        self._agents = agents
        self._region = region

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Awaitable[None] | None] | None = None,
        name: str | None = None,
        *,
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> ProcMesh:
        """Starts procs on each host and returns at once. The caller owns them.

        Args:
            per_host: the labels and sizes of the dimensions that each host adds.
            bootstrap: runs in each proc before any actor.
            name: what failures call the mesh.
            preload: modules to import once, in the template that the procs are forked from.
            env: variables to set, beside this process's own, before anything is imported.
        """
        if isinstance(preload, str):
            raise TypeError(f"preload takes a list of modules: [{preload!r}]")
        if not isinstance(per_host, Mapping | None):
            raise TypeError(f"per_host takes labelled sizes, such as {{'workers': {per_host!r}}}")
        per_host = per_host or {}
        region = _core.Region.whole(
            [*self._region.labels, *per_host], [*self._region.sizes, *per_host.values()]
        )
        hosts = tuple(self._agents[rank] for rank in self._region.ranks())
        procs = Procs(_core.random_id(), hosts, len(region) // len(hosts))
        mesh = ProcMesh(name or "procs", procs, region, _core.PROC_MAILBOX)

        search_path = json.dumps([os.fspath(entry) for entry in sys.path])
        recipe = make_recipe(
            [sys.executable, "-c", _TEMPLATE_PROGRAM, *preload],
            {**os.environ, **(env or {}), "ROOST_SYS_PATH": search_path},
        )
        boot = dumps((mesh.extent, list(preload), bootstrap))
        here = process()
        call = here.core.spawn_procs(here.owner, mesh._name, mesh._destination(), recipe, boot)
        mesh._started = when_returned(call, mesh._name, "bootstrap", lambda bodies: True)
        return mesh


def this_host() -> HostMesh:
    """The machine that the caller runs on, as a mesh without dimensions."""
    return HostMesh([process().core.host], _core.Region.whole([], []))


def this_proc() -> ProcMesh:
    """The caller's own process, as a mesh without dimensions."""
    here = process()
    region = _core.Region.whole(["procs"], [here.procs.per_host]).select("procs", here.core.rank)
    return ProcMesh("this_proc", here.procs, region, _core.PROC_MAILBOX)
