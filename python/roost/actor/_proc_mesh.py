"""Meshes of procs."""

from __future__ import annotations

import copy
import functools
import logging
import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from roost import _core
from roost.actor._actor import Actor, ActorMesh, RemoteMesh
from roost.actor._context import context
from roost.actor._future import CallFuture, Ends, Future, in_background
from roost.actor._left_out import left_out
from roost.actor._methods import check_arguments, endpoints_of, is_async, parameters_of
from roost.actor._output import set_logging, set_window
from roost.actor._pickling import pack, unpack
from roost.actor._restart import Restart, policy_of
from roost.actor._runtime import Proc, Procs, process
from roost.actor._sending import call, wait_for_credit
from roost.config import _seconds

if TYPE_CHECKING:
    from roost.actor._host_mesh import HostMesh
    from roost.tensor import Tensor

A = TypeVar("A", bound=Actor)
R = TypeVar("R")

_NO_DIMENSIONS = _core.Region.whole([], [])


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
        # For procs that restart, in their owner: how they boot, and the tasks that follow that.
        self._boot: tuple[Any, list[tuple[set[int], Callable[[], object]]]] | None = None

    @property
    def host_mesh(self) -> HostMesh:
        """The hosts that the whole mesh was spawned on."""
        from roost.actor._host_mesh import HostMesh  # Which spawns these.

        return self._hosts or HostMesh(self._procs.hosts, _NO_DIMENSIONS)

    def spawn(self, name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Starts `cls(*args, **kwargs)` on each proc. The caller owns the actors.

        Returns an ActorMesh that can be used at once. It is typed as `cls` for editors.
        """
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"{cls!r} must subclass roost.actor.Actor")
        is_async(cls)
        mesh = ActorMesh(name, self, cls)
        if taken := sorted(endpoints_of(cls).keys() & {*dir(ActorMesh), *vars(mesh)}):
            raise ValueError(f"the endpoint {taken[0]!r} is named like an attribute of meshes")
        if cls.__init__ is not object.__init__:
            check_arguments(parameters_of(cls.__init__), cls.__name__, (None, *args), kwargs)
        elif args or kwargs:
            raise TypeError(f"{cls.__name__}() takes no arguments")

        here, owner = process(), context().actor_instance
        body = pack((owner.actor_id, cls, args, kwargs))
        wait_for_credit(here, self._addressed(_core.LetterKind.SPAWN, name), self._name)
        to = mesh._addressed(_core.LetterKind.SPAWN, name)
        started = here.core.spawn(
            owner._id, to, body, policy_of(self._restart), [], None, self._detached
        )
        mesh._started = CallFuture(here, started, None, (name, "__init__"), lambda bodies: True)
        return cast(A, mesh)

    def activate(self) -> AbstractContextManager[None]:
        """Inside this, torch's operations run on each proc, and this process has only shapes."""
        from roost.tensor._dispatch import activating  # It needs torch.

        return activating(self)

    def rank_tensor(self, dim: str | Sequence[str]) -> Tensor:
        """A distributed scalar: each proc's position along one dimension, or several as one."""
        from roost.tensor._moving import rank_tensor

        return rank_tensor(self, dim)

    def rank_tensors(self) -> dict[str, Tensor]:
        return {label: self.rank_tensor(label) for label in self.extent}

    def with_restart(self, restart: Restart | None) -> ProcMesh:
        """The same procs, with another policy for the actors spawned through the result."""
        policy_of(restart)
        twin = copy.copy(self)
        twin._restart = restart
        return twin

    def stop(
        self, reason: str = "stopped by its owner", *, timeout: float | None = None
    ) -> Future[None]:
        """Ends the procs once their actors are idle, and kills them after `timeout` seconds."""
        here = process()
        if timeout is None:
            timeout = _seconds("stop_actor_timeout")
        elif not 0 <= timeout < math.inf:
            raise ValueError(f"the timeout must be a finite number of seconds, not {timeout}")
        if self._procs.id == here.core.mesh and len(self) == 1:
            raise ValueError("a proc cannot stop itself; its owner can")
        if self._procs.id == here.controller.mesh:
            raise ValueError("the controller's own process cannot be stopped")
        if len(self) != len(self._procs.hosts) * self._procs.per_host:
            raise ValueError("a slice of a proc mesh cannot be stopped; stop the whole mesh")
        outbox = getattr(sys.modules.get("roost.tensor._outbox"), "outbox", None)
        if outbox is None or not outbox.has_workers_on(self._procs.id):
            return Ends(here, [here.core.stop_procs(self._destination(), reason, timeout)])
        deadline = time.monotonic() + timeout

        def stop_after_tensors() -> None:
            outbox.finish(self._procs.id, timeout)
            self.stop(reason, timeout=max(deadline - time.monotonic(), 0)).get()

        return in_background(stop_after_tensors)

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Chooses where the procs' output goes, and the level of their root logger.

        Args:
            stream_to_client: to the controller, or else to the standard streams of their hosts.
            aggregate_window_sec: for how long lines are held to be merged. None merges nothing.
        """
        if not 0 <= level <= 255:
            raise ValueError(f"Invalid logging level: {level}; it is from 0 to 255")
        if not 0 <= (window := aggregate_window_sec or 0) < math.inf:
            raise ValueError(f"the window must be a finite number of seconds, not {window}")
        if stream_to_client and not self._forwards_output:
            warnings.warn("these procs were spawned without enable_log_forwarding", stacklevel=2)
        await on_controller(functools.partial(set_window, self._procs.id, window))
        await self._set_up(functools.partial(set_logging, stream_to_client, level))

    def _set_up(self, task: Callable[[], object]) -> Future[object]:
        """Runs a task in each proc, and from the owner's process also in its successors."""
        here = process()
        if self._boot is not None:
            self._boot[1].append((set(self._region.ranks()), task))
            here.core.replace_boot(self._procs.id, pack(self._boot))
        return self._run(task)

    def _run(self, task: Callable[[], R]) -> Future[R]:
        """Runs a short task in each proc, outside any actor, and gives the first one's result."""
        here, to = process(), self._addressed(_core.LetterKind.TASK, "setup")
        started = call(here, to, self._name, pack(task), _core.Gather.MERGED)
        return CallFuture(here, started, None, (self._name, "setup"), lambda all: unpack(all[0]))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_boot": None}

    def sync_workspace(self, *args: Any, **kwargs: Any) -> NoReturn:
        left_out("sync_workspace")

    async def __aenter__(self) -> ProcMesh:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()


def controller_mesh(controller: Proc) -> ProcMesh:
    procs = Procs(controller.mesh, (controller.host,), 1)
    return ProcMesh("controller", procs, _NO_DIMENSIONS, None)


def on_controller(task: Callable[[], R]) -> Future[R]:
    return controller_mesh(process().controller)._run(task)


def this_proc() -> ProcMesh:
    """The caller's own process, as a mesh without dimensions."""
    # What an actor spawns beside itself ends with it, so the proc's policy is not for that.
    return process().root.proc.with_restart(None)
