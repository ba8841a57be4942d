"""The interface by which a higher package adds values that live on other procs.

`roost.tensor` registers its distributed tensors here. This package never imports it: the first use
of an extension's feature loads the plugin that `roost/__init__.py` has declared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from roost._common import plugins
from roost.actor._messaging.future import Future

T = TypeVar("T")


class DeferredArguments(Protocol):
    """Is sent in place of an endpoint's arguments, which the actor's own proc then supplies."""

    def ready(self) -> Future[Any]:
        """Resolves when the arguments are there."""

    def arguments(self, ready: Future[Any]) -> Any:
        """Gives the positional and the keyword arguments."""

    def keep(self, result: Any) -> None:
        """Is given what the endpoint has returned."""

    def fail(self, error: BaseException) -> bool:
        """Is given what the endpoint has raised. Returns true if nobody else is to get it."""

    def end(self) -> None:
        """Is called last, however the call went."""


class Extension(Protocol):
    """Implements the methods of meshes and endpoints that lead to such values."""

    def activate(self, procs: Any) -> AbstractContextManager[None]:
        """Implements `ProcMesh.activate`."""

    def rank_tensor(self, procs: Any, dims: str | Sequence[str]) -> Any:
        """Implements `ProcMesh.rank_tensor`."""

    def rref(self, endpoint: Any, arguments: Any, send: Callable[[DeferredArguments], None]) -> Any:
        """Implements `Endpoint.rref`."""

    def send(
        self,
        endpoint: Any,
        index: int | None,
        arguments: Any,
        send: Callable[[DeferredArguments], T],
    ) -> T:
        """Sends arguments that raised DistributedValue, to all actors or the one at `index`."""

    def has_work_on(self, procs: int) -> bool:
        """Says whether `finish_work` must be called before that mesh of procs is stopped."""

    def finish_work(self, procs: int, timeout: float) -> None:
        """Waits until the procs have done all that the extension has given them."""


_extension: Extension | None = None


def register_extension(added: Extension) -> None:
    global _extension
    _extension = added


def loaded_extension() -> Extension | None:
    return _extension


def extension() -> Extension:
    if _extension is None:
        plugins.load("actor extension")
    assert _extension is not None
    return _extension
