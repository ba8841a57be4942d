"""The ways to call a method of the actors of a mesh."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, NoReturn, ParamSpec, Protocol, TypeVar

from roost import _core
from roost.actor._errors import error_from
from roost.actor._messaging.extension import DeferredArguments, extension
from roost.actor._messaging.future import CallFuture, Future, in_background
from roost.actor._messaging.port import Port
from roost.actor._messaging.sending import RemoteMesh, call, cast
from roost.actor._runtime import Process, process, running_actor_id
from roost.actor._serialization.bodies import Body, DistributedValue, Packed, pack, unpack
from roost.actor._shape import ValueMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


Parameters = tuple[tuple[str, Any, bool], ...]
"""The name and kind of each parameter, and whether it has a default."""


class Method(NamedTuple):
    """What a caller needs to know of a method. References carry these in place of the class."""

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


def _unpack_only(bodies: list[Body]) -> Any:
    return unpack(bodies[0])


class Endpoint(Generic[P, R]):
    """One method of the actors of a mesh. Each way of calling it sends at once."""

    def __init__(self, mesh: RemoteMesh, name: str, method: Method) -> None:
        self._mesh = mesh
        self._name = (mesh._name, name)
        self._method = method
        self._size = len(mesh)
        self._to = mesh._recipient(_core.MessageKind.ENDPOINT, name)
        # A response port may be handed to another proc, whose reply no host would wait for.
        self._gather = _core.Gather.UNMERGED if method.explicit_port else _core.Gather.MERGED
        self._accepted: set[Any] = set()  # The shapes of arguments that fit the signature.

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every actor of the mesh and gathers their results."""
        gather = functools.partial(ValueMesh._of_bodies, self._mesh._region)
        return self._send(args, kwargs, functools.partial(self._call, self._to, gather))

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the only actor of the mesh, and gives a future for its result."""
        if self._size != 1:
            raise ValueError(
                f"Can only use 'call_one' on a mesh of exactly 1 actor, and {self._mesh.extent} "
                f"has {self._size}; slice it, or use call or choose"
            )
        return self._send(args, kwargs, functools.partial(self._call, self._to, _unpack_only))

    def choose(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls one actor, picked at random, and gives a future for its result."""
        to, index = self._to_random_rank()
        return self._send(args, kwargs, functools.partial(self._call, to, _unpack_only), index)

    def broadcast(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls every actor and wants no reply. An exception there fails the actor."""
        self._send(args, kwargs, functools.partial(self._cast, self._to))

    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Calls every actor, and gives a future for the first reply, the second, and so on."""
        here = process()
        start = functools.partial(call, here, self._to, self._name[0], gather=_core.Gather.EACH)
        started = self._send(args, kwargs, start)
        return (_NthReply(here, started, self, earlier) for earlier in range(self._size))

    def rref(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Calls every actor, and leaves the tensors of its result there, as distributed tensors."""

        def send(deferred: DeferredArguments) -> None:  # If it is lost, the result says so.
            cast(process(), self._to, self._name[0], pack((deferred, None, False, None)), 0)

        self._check(args, kwargs)
        return extension().rref(self, (args, kwargs), send)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"call the endpoint {self._name[1]} with .call, .call_one or .broadcast")

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._mesh, self._name[1], self._method)

    def __repr__(self) -> str:
        return f"Endpoint({'.'.join(self._name)}, {self._mesh.extent})"

    def _call(
        self, to: _core.Recipient, convert: Callable[[list[Body]], A], body: Packed
    ) -> Future[A]:
        here = process()
        started = here.core.try_call(to, body, self._gather)
        if started is None:
            started = call(here, to, self._name[0], body, self._gather)
        return CallFuture(here, started, to, self._name, convert)

    def _cast(self, to: _core.Recipient, body: Packed) -> None:
        cast(process(), to, self._name[0], body, running_actor_id())

    def _send_to(self, port: Port[R] | None, args: Any, kwargs: Any, is_to_one: bool) -> None:
        """Implements the function `send`."""
        to, index = self._to_random_rank() if is_to_one else (self._to, None)
        self._send(args, kwargs, functools.partial(self._cast, to), index, port)

    def _send(
        self,
        args: Any,
        kwargs: Any,
        transmit: Callable[[Packed], A],
        index: int | None = None,
        port: Port[R] | None = None,
    ) -> A:
        """Checks and packs the arguments, for all actors or only the one at `index`."""
        if ((len(args), *kwargs) if kwargs else len(args)) not in self._accepted:
            self._check(args, kwargs)
        try:
            body = pack((args, kwargs, self._method.explicit_port, port))
        except DistributedValue:
            pass
        else:
            return transmit(body)
        return self._send_deferred((args, kwargs), transmit, index, port)

    def _send_deferred(
        self,
        arguments: Any,
        transmit: Callable[[Packed], A],
        index: int | None,
        port: Port[R] | None,
    ) -> A:
        def send(deferred: DeferredArguments) -> A:
            return transmit(pack((deferred, None, self._method.explicit_port, port)))

        return extension().send(self, index, arguments, send)

    def _check(self, args: Any, kwargs: Any) -> None:
        given = (None,) * (1 + self._method.explicit_port + len(args))
        check_arguments(self._method.parameters, self._name[1], given, kwargs)
        if len(self._accepted) < 64:
            self._accepted.add((len(args), *kwargs) if kwargs else len(args))

    def _to_random_rank(self) -> tuple[_core.Recipient, int]:
        # This must not use `random`, whose state is the user's.
        index = _core.random_id() % self._size
        return self._mesh._recipient(_core.MessageKind.ENDPOINT, self._name[1], index), index


class _NthReply(CallFuture[R]):
    def __init__(
        self, here: Process, started: _core.Call, endpoint: Endpoint[..., R], earlier: int
    ) -> None:
        super().__init__(here, started, endpoint._to, endpoint._name, _unpack_only)
        self._earlier = earlier

    def _take(self) -> Any:
        return self._call.arrival(self._earlier)

    def _decode(self, arrived: Any) -> R:
        index, outcome, body = arrived
        if outcome is not _core.Outcome.RETURNED:
            raise error_from(index, outcome, body, *self._name)
        return self._convert([body])

    # It need not wait for the whole call.
    _wait = Future._wait
    _wait_async = Future._wait_async


class NotAnEndpoint:
    """A method of the actors of a mesh that lacks `@endpoint`."""

    def __init__(self, mesh: RemoteMesh, class_name: str, name: str) -> None:
        self._mesh = mesh
        self._class_name = class_name
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"the method {self._name} of {self._class_name} is not annotated as an endpoint; "
            "add @endpoint, or wrap it in as_endpoint(...)"
        )

    call = call_one = choose = broadcast = stream = __call__


def as_endpoint(
    method: Any, *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes `mesh.method` callable although it lacks `@endpoint`.

    The options are those of `endpoint`.
    """
    if not isinstance(method, NotAnEndpoint):
        raise ValueError(
            f"expected a method of a spawned mesh that lacks @endpoint, not {method!r}"
        )
    return Endpoint(
        method._mesh, method._name, Method(None, False, explicit_response_port, propagate)
    )


class _Callee(Protocol):
    """An endpoint or a remote function."""

    def _send_to(self, port: Port[Any] | None, args: Any, kwargs: Any, is_to_one: bool) -> None: ...


def send(
    endpoint: _Callee,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls actors, and has their results and errors sent to a port.

    Args:
        endpoint: An endpoint of a mesh, or a remote function.
        args: The positional arguments.
        kwargs: The keyword arguments.
        port: Gets each result or error. Without one, the call is a broadcast.
        selection: "all" calls every actor, and "choose" one that is picked at random.
    """
    if selection not in ("all", "choose"):
        raise ValueError(f"the selection is 'all' or 'choose', not {selection!r}")
    if not hasattr(type(endpoint), "_send_to"):
        raise TypeError(f"send takes an @endpoint of a mesh or a remote function, not {endpoint!r}")
    endpoint._send_to(port, tuple(args), dict(kwargs), selection == "choose")


class Accumulator(Generic[P, R, A]):
    """Folds the results of an endpoint from the left, in the order in which they arrive.

    Args:
        endpoint: What to call.
        identity: The value to begin with.
        combine: Takes the value so far and one result, and gives the next value.
    """

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Calls every actor with these arguments, and gives a future for the folded value."""
        results = (future.get() for future in self._endpoint.stream(*args, **kwargs))
        return in_background(lambda: functools.reduce(self._combine, results, self._identity))
