"""Marks the methods of an actor that messages can call, and finds them again."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from roost.actor._messaging.endpoint import Endpoint, Method, parameters_of
from roost.actor._messaging.port import Port

P = ParamSpec("P")
R = TypeVar("R")


class EndpointMethod(Generic[P, R]):
    """What `@endpoint` leaves in an actor's class."""

    def __init__(
        self, function: Callable[..., Any], explicit_port: bool, concurrent: bool, propagate: Any
    ) -> None:
        if isinstance(function, EndpointMethod):
            raise ValueError("use either @endpoint or @concurrent_endpoint on a method, once")
        if not callable(function):
            raise TypeError(f"an endpoint must be a method, not {function!r}")
        if concurrent and not inspect.iscoroutinefunction(function):
            raise ValueError(f"@concurrent_endpoint needs an async def, and {function} is sync")
        self.function = function
        self.explicit_port = explicit_port
        self.concurrent = concurrent
        self.propagate = propagate
        self.__doc__ = function.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return EndpointMethod, (self.function, self.explicit_port, self.concurrent, self.propagate)

    if TYPE_CHECKING:
        # A mesh is typed as its actors' class, so that editors complete `mesh.method.call`.
        def __get__(self, instance: object, owner: type) -> Endpoint[P, R]: ...

    else:

        def __get__(self, instance: object, owner: type) -> object:
            return self if instance is None else self.function.__get__(instance, owner)

        def __call__(self, *args: object, **kwargs: object) -> object:
            return self.function(*args, **kwargs)  # This serves `Base.method(self)`.


class _Marker(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> EndpointMethod[P, R]: ...


class _PortMarker(Protocol):
    def __call__(
        self, function: Callable[Concatenate[Any, Port[R], P], object], /
    ) -> EndpointMethod[P, R]: ...


class _Decorator:
    """Lets messages call a method of an actor. It is used bare, or called with options."""

    def __init__(self, concurrent: bool) -> None:
        self._concurrent = concurrent

    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        explicit_response_port: Literal[True],
        propagate: Any = None,
        instrument: bool = True,
    ) -> _PortMarker: ...
    @overload
    def __call__(
        self,
        /,
        *,
        explicit_response_port: Literal[False] = False,
        propagate: Any = None,
        instrument: bool = True,
    ) -> _Marker: ...
    def __call__(
        self,
        function: Any = None,
        /,
        *,
        explicit_response_port: bool = False,
        propagate: Any = None,
        instrument: bool = True,
    ) -> Any:
        def mark(method: Callable[..., Any]) -> EndpointMethod[Any, Any]:
            return EndpointMethod(method, explicit_response_port, self._concurrent, propagate)

        return mark if function is None else mark(function)


endpoint = _Decorator(concurrent=False)
"""A decorator that lets messages call a method of an actor.

With `explicit_response_port=True` the method gets a Port after `self`, and answers through it.
`propagate` is for `rref`, as in `roost.remote`.
"""
concurrent_endpoint = _Decorator(concurrent=True)
"""Like `endpoint`, but the async method runs as a task, so that later messages go on."""


def _members_of(cls: type) -> dict[str, Any]:
    return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}


def endpoints_of(cls: type) -> dict[str, EndpointMethod[Any, Any]]:
    members = _members_of(cls).items()
    return {name: value for name, value in members if isinstance(value, EndpointMethod)}


def methods_of(cls: type) -> Mapping[str, Method]:
    methods = {
        name: Method(None, False, False)
        for name, value in _members_of(cls).items()
        if inspect.isfunction(value) and not name.startswith("__")
    }
    for name, marked in endpoints_of(cls).items():
        methods[name] = Method(
            parameters_of(marked.function), True, marked.explicit_port, marked.propagate
        )
    return methods


def is_async(cls: type) -> bool:
    """Says whether the actor gets an event loop.

    A class without endpoints gets one, for the tasks that its `__init__` may start.
    """
    kinds = {inspect.iscoroutinefunction(each.function) for each in endpoints_of(cls).values()}
    if len(kinds) > 1:
        raise ValueError(f"{cls.__name__} mixes both async and sync endpoints; use one kind")
    if (cleanup := getattr(cls, "__cleanup__", None)) is not None:
        kinds.add(inspect.iscoroutinefunction(cleanup))
    if len(kinds) > 1:
        wanted = "sync" if inspect.iscoroutinefunction(cleanup) else "async"
        raise ValueError(f"{cls.__name__} has {wanted} endpoints, so its __cleanup__ must be too")
    return False not in kinds
