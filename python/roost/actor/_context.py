"""Which actor, and which message, the running code belongs to."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from roost import _core
from roost.actor._runtime import Process, process
from roost.actor._shape import Extent, Point

if TYPE_CHECKING:
    from roost.actor._proc_mesh import ProcMesh


class Instance:
    """One running actor. Code outside any actor belongs to its proc's root."""

    def __init__(
        self, here: Process, order: _core.Delivery | None, proc_mesh: ProcMesh, creator: str | None
    ) -> None:
        self._here = here
        self._id = _core.ROOT_ACTOR if order is None else order.actor
        self._mailbox = _core.PROC_MAILBOX if order is None else order.subject
        self._order = order
        # The letter that the actor must finish before it takes another.
        self._in_hand = order
        self._aborted = False
        self.name = "root" if order is None else order.name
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
        return self.proc_mesh.slice(**Point(self._here.core.rank, self.proc_mesh.extent))

    @property
    def proc_id(self) -> str:
        core = self._here.core
        return f"{self.proc_mesh._name}[{core.rank}]-{core.mesh:016x}@{core.host}"

    @property
    def actor_id(self) -> str:
        return f"{self.name}[{self.rank.rank}]-{self._mailbox:016x}@{self.proc_id}"

    def abort(self, reason: str | None = None) -> None:
        """Fails the actor once its code returns or waits. The current call gets no result."""
        self._require_actor()
        self._aborted = True
        cause = f"it aborted itself: {reason or 'no reason was given'}"
        self._here.core.request_end(self._id, _core.Ending(_core.Fate.FAILED, cause))

    kill = abort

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
    actor_instance: Instance
    _letter: _core.Delivery | None

    @property
    def message_rank(self) -> Point:
        """The actor's position in the slice that the current message was sent to."""
        return self.actor_instance.rank if self._letter is None else _position_of(self._letter)


running: ContextVar[tuple[Instance, _core.Delivery] | None] = ContextVar("running", default=None)


def _position_of(letter: _core.Delivery) -> Point:
    return Point(letter.index, Extent._of(letter.extent))


def running_actor_id() -> int:
    current = running.get()
    return _core.ROOT_ACTOR if current is None else current[0]._id


def context() -> Context:
    """The running actor and its current message. Tasks inherit it, and new threads do not."""
    return Context(*(running.get() or (process().root, None)))


def current_rank() -> Point:
    """This actor's position in the slice that the current message was sent to."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """The extent of the slice that the current message was sent to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    return context().actor_instance.actor_id
