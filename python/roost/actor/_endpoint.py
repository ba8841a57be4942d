"""The ways to call a method of the actors of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, TypeVar

from roost import _core
from roost.actor._context import running_actor_id
from roost.actor._errors import error_from
from roost.actor._future import CallFuture, Future, in_background
from roost.actor._methods import Method, check_arguments
from roost.actor._pickling import Body, Packed, pack, unpack
from roost.actor._runtime import Process, process
from roost.actor._sending import call, cast
from roost.actor._tensors import DistributedArgument
from roost.actor._value_mesh import ValueMesh

if TYPE_CHECKING:
    from roost.actor._actor import ActorMesh
    from roost.actor._port import Port
    from roost.tensor._remote import Remote

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


def _unpack_only(bodies: list[Body]) -> Any:
    return unpack(bodies[0])


class Endpoint(Generic[P, R]):
    """One method of the actors of a mesh. Each way of calling it sends at once."""

    def __init__(self, mesh: ActorMesh, name: str, method: Method) -> None:
        self._mesh = mesh
        self._name = (mesh._name, name)
        self._method = method
        self._size = len(mesh)
        self._to = mesh._addressed(_core.LetterKind.MESSAGE, name)
        # A response port may be handed to another proc, whose reply no host would wait for.
        self._gather = _core.Gather.UNMERGED if method.explicit_port else _core.Gather.MERGED
        self._accepted: set[Any] = set()  # The shapes of arguments that fit the signature.

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every actor of the mesh and gathers their results."""
        gather = functools.partial(ValueMesh._of_bodies, self._mesh._region)
        return self._send(args, kwargs, functools.partial(self._call, self._to, gather))

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the only actor of the mesh."""
        if self._size != 1:
            raise ValueError(
                f"Can only use 'call_one' on a mesh of exactly 1 actor, and {self._mesh.extent} "
                f"has {self._size}; slice it, or use call or choose"
            )
        return self._send(args, kwargs, functools.partial(self._call, self._to, _unpack_only))

    def choose(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls one actor, picked at random."""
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
        return (_Arrival(here, started, self, earlier) for earlier in range(self._size))

    def rref(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Calls every actor, and leaves the tensors of its result there, as distributed tensors."""
        from roost.tensor._visits import rref

        def send(visit: object) -> None:  # Its loss shows in the result.
            cast(process(), self._to, self._name[0], pack((visit, None, False, None)), 0)

        self._check(args, kwargs)
        return rref(self, (args, kwargs), send)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"call the endpoint {self._name[1]} with .call, .call_one or .broadcast")

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._mesh, self._name[1], self._method)

    def __repr__(self) -> str:
        return f"Endpoint({'.'.join(self._name)}, {self._mesh.extent})"

    def _call(
        self, to: _core.Addressed, convert: Callable[[list[Body]], A], body: Packed
    ) -> Future[A]:
        here = process()
        started = here.core.try_call(to, body, self._gather)
        if started is None:
            started = call(here, to, self._name[0], body, self._gather)
        return CallFuture(here, started, to, self._name, convert)

    def _cast(self, to: _core.Addressed, body: Packed) -> None:
        cast(process(), to, self._name[0], body, running_actor_id())

    def _send_to(self, port: Port[R] | None, args: Any, kwargs: Any, is_to_one: bool) -> None:
        """For `send`."""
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
        """To all actors, or the one at `index`."""
        if ((len(args), *kwargs) if kwargs else len(args)) not in self._accepted:
            self._check(args, kwargs)
        has_port = self._method.explicit_port
        try:
            body = pack((args, kwargs, has_port, port))
        except DistributedArgument:
            from roost.tensor._visits import send_with_tensors
        else:
            return transmit(body)
        return send_with_tensors(
            self, index, (args, kwargs), lambda visit: transmit(pack((visit, None, has_port, port)))
        )

    def _check(self, args: Any, kwargs: Any) -> None:
        given = (None,) * (1 + self._method.explicit_port + len(args))
        check_arguments(self._method.parameters, self._name[1], given, kwargs)
        if len(self._accepted) < 64:
            self._accepted.add((len(args), *kwargs) if kwargs else len(args))

    def _to_random_rank(self) -> tuple[_core.Addressed, int]:
        # Not by `random`, whose state is the user's.
        index = _core.random_id() % self._size
        return self._mesh._addressed(_core.LetterKind.MESSAGE, self._name[1], index), index


class _Arrival(CallFuture[R]):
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

    _wait = Future._wait  # It need not wait for the whole call.


class NotAnEndpoint:
    """A method of the actors of a mesh that lacks `@endpoint`."""

    def __init__(self, mesh: ActorMesh, name: str) -> None:
        self._mesh = mesh
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"the method {self._name} of {self._mesh._class_name} is not annotated as an endpoint; "
            "add @endpoint, or wrap it in as_endpoint(...)"
        )

    call = call_one = choose = broadcast = stream = __call__


def as_endpoint(
    method: Any, *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes `mesh.method` callable although it lacks `@endpoint`."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError(
            f"expected a method of a spawned mesh that lacks @endpoint, not {method!r}"
        )
    return Endpoint(
        method._mesh, method._name, Method(None, False, explicit_response_port, propagate)
    )


def send(
    endpoint: Endpoint[..., R] | Remote,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls all actors, or a random one, and has their results and errors sent to `port`."""
    if selection not in ("all", "choose"):
        raise ValueError(f"the selection is 'all' or 'choose', not {selection!r}")
    if not hasattr(type(endpoint), "_send_to"):
        raise TypeError(f"send takes an @endpoint of a mesh or a remote function, not {endpoint!r}")
    endpoint._send_to(port, tuple(args), dict(kwargs), selection == "choose")


class Accumulator(Generic[P, R, A]):
    """Folds the results of an endpoint from the left, in the order in which they arrive."""

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        results = (future.get() for future in self._endpoint.stream(*args, **kwargs))
        return in_background(lambda: functools.reduce(self._combine, results, self._identity))
