"""The base class of actors, and references to meshes of them."""

from __future__ import annotations

import builtins
import inspect
import logging
from typing import TYPE_CHECKING, Any

from roost import _core
from roost.actor._endpoint import Endpoint, EndpointMethod
from roost.actor._future import Future, when_answered
from roost.actor._runtime import Procs, process
from roost.actor._shape import Mesh

if TYPE_CHECKING:
    from typing_extensions import Self


class Actor:
    """Has a thread of its own, and handles one message at a time.

    To supervise the meshes that it spawns, define `__supervise__(self, failure) -> bool`.
    """

    @property
    def logger(self) -> logging.Logger:
        return logging.getLogger(f"roost.actor.{type(self).__name__}")

    if TYPE_CHECKING:
        # A mesh is typed as its actors' class, so its own methods are declared here.
        def slice(self, **dims: int | builtins.slice) -> Self: ...
        def stop(self, reason: str = ...) -> Future[None]: ...
        @property
        def initialized(self) -> Future[bool]: ...


class RemoteMesh(Mesh):
    """A reference to procs or actors. It can be sent in messages, even before they have started."""

    def __init__(self, name: str, procs: Procs, region: _core.Region, mailbox: int) -> None:
        self._name = name
        self._procs = procs
        self._region = region
        self._mailbox = mailbox
        self._started: Future[bool] | None = None

    @property
    def initialized(self) -> Future[bool]:
        """Resolves when all ranks have started. A copy that came in a message resolves at once."""
        if self._started is None:
            return Future._of(lambda: True, lambda doorbell: None, bool)
        return self._started

    def _destination(self) -> _core.Destination:
        return self._procs.destination(self._region.ranks(), self._mailbox)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_started": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}, {self.extent})"


class ActorMesh(RemoteMesh):
    """Actors of one class, one on each proc of a mesh. Its attributes are their endpoints."""

    def __init__(self, name: str, procs: Procs, region: _core.Region, cls: type[Actor]) -> None:
        super().__init__(name, procs, region, _core.random_id())
        self._class = cls

    def stop(self, reason: str = "stopped by its owner") -> Future[None]:
        """Ends the actors after the messages that this process has sent them so far."""
        call = process().core.stop_actors(self._destination(), reason.encode())
        return when_answered(call, lambda answers: None)

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        if "_class" not in vars(self):  # While it is being unpickled.
            raise AttributeError(name)
        method = inspect.getattr_static(self._class, name, None)
        if not isinstance(method, EndpointMethod):
            raise AttributeError(f"{self._class.__name__} has no @endpoint named {name!r}")
        return Endpoint(self, name, method.signature)
