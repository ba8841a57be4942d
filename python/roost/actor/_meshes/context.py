"""Tells the running code which proc, actor and message it belongs to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from roost import _core
from roost.actor._meshes.procs import ProcMesh
from roost.actor._runtime import ActorState, Process, process, running
from roost.actor._shape import Extent, Point


class Instance(ActorState):
    """One running actor. Code outside any actor belongs to its proc's root."""

    def __init__(
        self, here: Process, order: _core.Delivery | None, proc_mesh: ProcMesh, creator: str | None
    ) -> None:
        self._here = here
        self._id = _core.ROOT_ACTOR if order is None else order.actor
        self._mailbox = _core.PROC_MAILBOX if order is None else order.subject
        self._order = order
        self._exclusive_message = order
        self._aborted = False
        self.name = "root" if order is None else order.name
        """The name that its mesh was spawned with."""
        self.proc_mesh = proc_mesh
        """The procs that the actor's own proc was spawned with."""
        self.creator = creator
        """The `actor_id` of its owner."""

    @property
    def rank(self) -> Point:
        """Its position in the mesh as that was spawned."""
        if self._order is None:
            return Point(self._here.core.rank, self.proc_mesh.extent)
        return _position_of(self._order)

    @property
    def proc(self) -> ProcMesh:
        """Its own proc, as a mesh without dimensions."""
        return self.proc_mesh.slice(**Point(self._here.core.rank, self.proc_mesh.extent))

    @property
    def proc_id(self) -> str:
        """A text that names its proc uniquely."""
        core = self._here.core
        return f"{self.proc_mesh._name}[{core.rank}]-{core.mesh:016x}@{core.host}"

    @property
    def actor_id(self) -> str:
        """A text that names it uniquely."""
        return f"{self.name}[{self.rank.rank}]-{self._mailbox:016x}@{self.proc_id}"

    def abort(self, reason: str | None = None) -> None:
        """Fails the actor once its code returns or waits. The current call gets no result."""
        self._require_actor()
        self._aborted = True
        self._here.core.abort(self._id, f"it aborted itself: {reason or 'no reason was given'}")

    kill = abort
    """The same as `abort`."""

    def stop(self, reason: str | None = None) -> None:
        """Ends the actor after the messages that it has by now. That is no failure."""
        self._require_actor()
        here = self._here
        here.core.stop_actors(here.proc.destination(self._mailbox), reason or "it stopped itself")

    def _require_actor(self) -> None:
        if self._order is None:
            raise RuntimeError("this code runs outside any actor; use sys.exit to end a program")

    def __repr__(self) -> str:
        return self.actor_id


@dataclass(frozen=True)
class Context:
    """What `context()` gives."""

    actor_instance: Instance
    """The running actor."""
    _message: _core.Delivery | None

    @property
    def message_rank(self) -> Point:
        """The actor's position in the slice that the current message was sent to."""
        return self.actor_instance.rank if self._message is None else _position_of(self._message)


def _position_of(message: _core.Delivery) -> Point:
    return Point(message.index, Extent._of(message.extent))


def context() -> Context:
    """Gives the running actor and its current message. Tasks inherit it, and new threads do not."""
    current: Any = running.get() or (process().root, None)
    return Context(*current)


def current_rank() -> Point:
    """Gives this actor's position in the slice that the current message was sent to."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """Gives the extent of the slice that the current message was sent to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Gives the `actor_id` of the running actor."""
    return context().actor_instance.actor_id


def root_instance() -> Instance:
    """The stand-in for an actor that this proc's code outside any actor belongs to."""
    root = process().root
    assert isinstance(root, Instance)
    return root


def this_proc() -> ProcMesh:
    """Gives the caller's own process, as a mesh without dimensions."""
    # What an actor spawns beside itself ends with it, so the proc's policy is not for that.
    return root_instance().proc.with_restart(None)
