"""The base class of actors, and references to meshes of them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from roost import _core
from roost.actor._endpoint import Endpoint, NotAnEndpoint
from roost.actor._errors import UndeliverableMessage
from roost.actor._future import Ends, Future, resolved
from roost.actor._methods import methods_of
from roost.actor._runtime import Procs, process
from roost.actor._shape import Mesh

if TYPE_CHECKING:
    from typing_extensions import Self

    from roost.actor._proc_mesh import ProcMesh

    # A mesh is typed as its actors' class, so the class is declared with a mesh's own methods.
    class _TypedAsMesh(Mesh):
        def stop(self, reason: str = ...) -> Future[None]: ...
        @property
        def initialized(self) -> Future[bool]: ...

else:
    _TypedAsMesh = object


class Actor(_TypedAsMesh):
    """Has a thread of its own, and handles one message at a time.

    It may define `__supervise__(self, failure) -> bool` to supervise the meshes that it spawns, and
    `__cleanup__(self, exception)` to run at its end.
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        return logging.getLogger(f"roost.actor.{type(self).__name__}")

    def _handle_undeliverable_message(
        self, message: UndeliverableMessage
    ) -> bool | Awaitable[bool]:
        """Gets each broadcast or port message of this actor's that was lost. False fails it."""
        return False

    def _answer_probe(self) -> None:
        """Tells a caller that this actor has not ended."""


class RemoteMesh(Mesh):
    """A reference to procs or actors. It can be sent in messages, even before they have started."""

    def __init__(self, name: str, procs: Procs, region: _core.Region, mailbox: int) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a mesh's name is a text, not {name!r}")
        self._name = name
        self._procs = procs
        self._region = region
        self._mailbox = mailbox
        self._started: Future[bool] | None = None

    @property
    def initialized(self) -> Future[bool]:
        """Resolves when all ranks have started. A copy that came in a message resolves at once."""
        return self._started or resolved(True)

    def _destination(self, ranks: list[int] | None = None) -> _core.Destination:
        return self._procs.destination(ranks or self._region.ranks(), self._mailbox)

    def _addressed(
        self, kind: _core.LetterKind, name: str, index: int | None = None
    ) -> _core.Addressed:
        """To all ranks, or to the one at `index`."""
        to = self._destination(None if index is None else [self._region.rank_at(index)])
        return _core.Addressed(to, kind, name, self._region, index or 0)

    def _own_state(self) -> dict[str, Any]:
        # A copy, since another thread may be adding an endpoint.
        return {
            key: value for key, value in vars(self).copy().items() if type(value) is not Endpoint
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**self._own_state(), "_started": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}, {self.extent})"


class ActorMesh(RemoteMesh):
    """Actors of one class, one on each proc of a mesh. Its attributes are their endpoints."""

    def __init__(self, name: str, procs: ProcMesh, cls: type[Actor]) -> None:
        super().__init__(name, procs._procs, procs._region, _core.random_id())
        self._home = procs._name, procs._restart
        self._class_name = cls.__name__
        self._methods = methods_of(cls)

    def __class_getitem__(cls, actor_class: object) -> type[Self]:
        return cls

    def stop(self, reason: str = "stopped by its owner") -> Future[None]:
        """Ends the actors after the messages that this process has sent them so far."""
        here = process()
        return Ends(here, [here.core.stop_actors(self._destination(), reason)])

    def __getattr__(self, name: str) -> Any:
        if "_methods" not in vars(self):  # While it is being unpickled.
            raise AttributeError(name)
        if (method := self._methods.get(name)) is None:
            raise AttributeError(f"{self._class_name} has no @endpoint named {name!r}")
        if not method.is_endpoint:
            return NotAnEndpoint(self, name)
        return vars(self).setdefault(name, Endpoint(self, name, method))

    def __dir__(self) -> list[str]:
        endpoints = (name for name, method in self._methods.items() if method.is_endpoint)
        return sorted({*super().__dir__(), *endpoints})
