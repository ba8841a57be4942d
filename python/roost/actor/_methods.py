"""Marks the methods of an actor that messages can call, and describes them to callers."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

if TYPE_CHECKING:
    from roost.actor._endpoint import Endpoint
    from roost.actor._port import Port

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
            return self.function(*args, **kwargs)  # As in `Base.method(self)`.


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
    def __init__(self, concurrent: bool, documentation: str) -> None:
        self._concurrent = concurrent
        self.__doc__ = documentation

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


endpoint = _Decorator(
    False,
    """Lets messages call a method of an actor.

    With `explicit_response_port=True` the method gets a Port after `self`, and answers through it.
    `propagate` is for `rref`, as in `roost.remote`.
    """,
)
concurrent_endpoint = _Decorator(
    True, "Like `endpoint`, but the method runs as a task, so that later messages go on."
)

Parameters = tuple[tuple[str, Any, bool], ...]
"""The name and kind of each parameter, and whether it has a default."""


class Method(NamedTuple):
    """What a caller needs to know of one. References carry these in place of the class."""

    parameters: Parameters | None
    is_endpoint: bool
    explicit_port: bool
    propagate: Any = None


def parameters_of(function: Callable[..., Any]) -> Parameters | None:
    try:
        # A decorator may change the arguments, so its wrapper's own signature is the one to check.
        listed = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return None
    return tuple((each.name, each.kind, each.default is not each.empty) for each in listed)


def check_arguments(parameters: Parameters | None, name: str, args: Any, kwargs: Any) -> None:
    """`args` includes stand-ins for `self` and a response port."""
    if parameters is None:
        return
    empty = inspect.Parameter.empty
    signature = inspect.Signature(
        [
            inspect.Parameter(label, kind, default=None if has_default else empty)
            for label, kind, has_default in parameters
        ]
    )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}(): {error}") from None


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
    """A class that says neither gets an event loop, for the tasks that `__init__` may start."""
    kinds = {inspect.iscoroutinefunction(each.function) for each in endpoints_of(cls).values()}
    if len(kinds) > 1:
        raise ValueError(f"{cls.__name__} mixes both async and sync endpoints; use one kind")
    if (cleanup := getattr(cls, "__cleanup__", None)) is not None:
        kinds.add(inspect.iscoroutinefunction(cleanup))
    if len(kinds) > 1:
        wanted = "sync" if inspect.iscoroutinefunction(cleanup) else "async"
        raise ValueError(f"{cls.__name__} has {wanted} endpoints, so its __cleanup__ must be too")
    return False not in kinds
