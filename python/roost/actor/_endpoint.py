"""Endpoints: the methods of an actor that messages can call, and the ways to call them."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from roost import _core
from roost.actor._future import Future, when_returned
from roost.actor._pickling import dumps
from roost.actor._runtime import process
from roost.actor._value_mesh import ValueMesh

if TYPE_CHECKING:
    from roost.actor._actor import ActorMesh

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Endpoint(Generic[P, R]):
    """One method of the actors of a mesh. Each way of calling it sends at once."""

    def __init__(self, mesh: ActorMesh, name: str, signature: inspect.Signature) -> None:
        self._mesh = mesh
        self._name = name
        self._signature = signature

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every actor of the mesh and gathers their results."""
        extent = self._mesh.extent
        return self._call(
            args, kwargs, lambda bodies: ValueMesh(extent, [pickle.loads(b) for b in bodies])
        )

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the only actor of the mesh."""
        if len(self._mesh) != 1:
            raise ValueError(
                f"call_one needs exactly 1 actor, and the mesh {self._mesh.extent} has "
                f"{len(self._mesh)}; slice it, or use call"
            )
        return self._call(args, kwargs, lambda bodies: pickle.loads(bodies[0]))

    def broadcast(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls every actor and wants no reply. An exception there fails the actor."""
        to, body = self._prepare(args, kwargs)
        process().core.cast(to, _core.LetterKind.MESSAGE, body)

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"call the endpoint {self._name} with .call, .call_one or .broadcast")

    def _call(self, args: Any, kwargs: Any, decode: Callable[[list[bytes]], T]) -> Future[T]:
        call = process().core.call(*self._prepare(args, kwargs))
        return when_returned(call, self._mesh._name, self._name, decode)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[_core.Destination, bytes]:
        check_arguments(self._signature, self._name, args, kwargs)
        body = dumps((self._name, self._mesh.extent, args, kwargs))
        to = self._mesh._destination()
        process().wait_for_credit(to, self._mesh._name)
        return to, body


def check_arguments(signature: inspect.Signature, name: str, args: Any, kwargs: Any) -> None:
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}(): {error}") from None


class EndpointMethod(Generic[P, R]):
    """What `@endpoint` leaves in an actor's class."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__doc__ = function.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return EndpointMethod, (self.function,)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    if TYPE_CHECKING:
        # A mesh is typed as its actors' class, so that editors complete `mesh.method.call`.
        def __get__(self, instance: object, owner: type) -> Endpoint[P, R]: ...

    else:

        def __get__(self, instance: object, owner: type) -> object:
            return self if instance is None else self.function.__get__(instance, owner)


@overload
def endpoint(function: Callable[Concatenate[Any, P], Awaitable[R]]) -> EndpointMethod[P, R]: ...
@overload
def endpoint(function: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R]: ...
def endpoint(function: Callable[..., Any]) -> EndpointMethod[Any, Any]:
    """Lets messages call a method of an actor."""
    return EndpointMethod(function)


def endpoints_of(cls: type) -> dict[str, EndpointMethod[Any, Any]]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if isinstance(value, EndpointMethod)}


def is_async(cls: type) -> bool:
    kinds = {inspect.iscoroutinefunction(each.function) for each in endpoints_of(cls).values()}
    if len(kinds) > 1:
        raise ValueError(f"{cls.__name__} mixes both async and sync endpoints; use one kind")
    return True in kinds
