"""The base class of actors, and references to meshes of them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from roost import _core
from roost.actor._errors import UndeliverableMessage
from roost.actor._meshes.restart import Restart
from roost.actor._messaging.decorators import methods_of
from roost.actor._messaging.endpoint import Endpoint, NotAnEndpoint
from roost.actor._messaging.future import AllDone, Future
from roost.actor._messaging.sending import RemoteMesh
from roost.actor._runtime import process
from roost.actor._shape import Mesh

if TYPE_CHECKING:
    from typing_extensions import Self

    # A mesh is typed as its actors' class, so the class is declared with a mesh's own methods.
    class _TypedAsMesh(Mesh):
        def stop(self, reason: str = ...) -> Future[None]:
            """On a mesh of these actors, this is `ActorMesh.stop`."""

        @property
        def initialized(self) -> Future[bool]:
            """On a mesh of these actors, this is `ActorMesh.initialized`."""

else:
    _TypedAsMesh = object


class Actor(_TypedAsMesh):
    """The base class of actors. Each has a thread of its own, and handles one message at a time.

    It may define `__supervise__(self, failure) -> bool` to supervise the meshes that it spawns, and
    `__cleanup__(self, exception)` to run at its end.
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """A logger that is named after the actor's class."""
        return logging.getLogger(f"roost.actor.{type(self).__name__}")

    def _handle_undeliverable_message(
        self, message: UndeliverableMessage
    ) -> bool | Awaitable[bool]:
        """Gets each lost broadcast or port message that it sent. Returning False fails it."""
        return False

    def _roost_ping(self) -> None:
        """Does nothing. Its reply tells a caller that this actor has not ended."""


class ActorMesh(RemoteMesh):
    """Actors of one class, one on each proc of a mesh. Its attributes are their endpoints."""

    def __init__(self, name: str, procs: RemoteMesh, cls: type[Actor]) -> None:
        super().__init__(name, procs._procs, procs._region, _core.random_id())
        # With these two, an extension can spawn on the same procs as their owner would.
        self._procs_name = procs._name
        self._restart: Restart | None = None
        self._class_name = cls.__name__
        self._methods = methods_of(cls)

    def __class_getitem__(cls, actor_class: object) -> type[Self]:
        return cls

    def stop(self, reason: str = "stopped by its owner") -> Future[None]:
        """Ends the actors after the messages that this process has sent them so far."""
        here = process()
        return AllDone(here, [here.core.stop_actors(self._destination(), reason)])

    def _own_state(self) -> dict[str, Any]:
        # The state is copied first, since another thread may be adding an endpoint to it.
        state = super()._own_state()
        return {key: value for key, value in state.items() if type(value) is not Endpoint}

    def __getattr__(self, name: str) -> Any:
        if "_methods" not in vars(self):  # It is being unpickled.
            raise AttributeError(name)
        if (method := self._methods.get(name)) is None:
            raise AttributeError(f"{self._class_name} has no @endpoint named {name!r}")
        if not method.is_endpoint:
            return NotAnEndpoint(self, self._class_name, name)
        return vars(self).setdefault(name, Endpoint(self, name, method))

    def __dir__(self) -> list[str]:
        endpoints = (name for name, method in self._methods.items() if method.is_endpoint)
        return sorted({*super().__dir__(), *endpoints})
