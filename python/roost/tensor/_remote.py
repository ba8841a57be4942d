"""Functions that run on the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, overload

from roost import _core
from roost.actor import Future, Port, ValueMesh
from roost.actor._pickling import Body, unpack
from roost.actor._shape import Extent
from roost.tensor._calls import Call, Forward
from roost.tensor._errors import calling_site, checked
from roost.tensor._handles import place_for
from roost.tensor._invocation import (
    Given,
    Invocation,
    Propagate,
    check_propagate,
    declared_changes,
    only,
)
from roost.tensor._outbox import outbox
from roost.tensor._places import Place


def _any_rank_of(place: Place) -> int:
    return place.team.ranks[_core.random_id() % len(place.team.ranks)]


class Remote:
    """A function that runs on each proc of the active mesh, in turn with the tensor operations."""

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted path, not {function!r}")
        check_propagate(propagate)
        self._function = function
        self._propagate = propagate
        self._name = function if isinstance(function, str) else getattr(function, "__name__", "it")
        self.__doc__ = None if isinstance(function, str) else function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The tensors in its result stay on the workers, as distributed tensors."""
        given, place = self._prepare(args, kwargs)
        invocation = Invocation(self._name, self._propagate, given, place, None)
        terms = invocation.changed, invocation.kept_as, given.body, invocation.is_heard
        outbox.add(place, Call(calling_site(), self._name, place.team, given.arguments, *terms))
        return invocation.result()

    rref = __call__

    def call(self, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Brings each rank's result here."""
        command, place = self._command(args, kwargs)
        extent = Extent(place.team.labels, place.team.sizes)

        def gather(bodies: list[Body]) -> ValueMesh[Any]:
            return ValueMesh(extent, [checked(unpack(body)) for body in bodies])

        return outbox.ask(place, place.team.ranks, command, gather)

    def call_one(self, *args: Any, **kwargs: Any) -> Future[Any]:
        command, place = self._command(args, kwargs)
        if len(place.team.ranks) != 1:
            raise ValueError(
                f"Can only use 'call_one' on a mesh of exactly 1 proc, and {place.team} has "
                f"{len(place.team.ranks)}; use call or choose"
            )
        return outbox.ask(place, place.team.ranks, command, only)

    def choose(self, *args: Any, **kwargs: Any) -> Future[Any]:
        command, place = self._command(args, kwargs)
        return outbox.ask(place, [_any_rank_of(place)], command, only)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """A future for each rank, in the order of the ranks."""
        command, place = self._command(args, kwargs)
        return iter([outbox.ask(place, [rank], command, only) for rank in place.team.ranks])

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        self._send_to(None, args, kwargs, is_to_one=False)

    def _send_to(self, port: Port[Any] | None, args: Any, kwargs: Any, is_to_one: bool) -> None:
        """For `send`."""
        call, place = self._command(args, kwargs)
        call.is_heard = port is not None
        command = call if port is None else Forward(call, port)
        if is_to_one:
            outbox.ask(place, [_any_rank_of(place)], command, only)
        else:
            outbox.add(place, command)
            outbox.pace(len(call.body))

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Given, Place]:
        given = Given((self._function, args, kwargs))
        return given, place_for(given.handles, f"the remote function {self._name}")

    def _command(self, args: Any, kwargs: Any) -> tuple[Call, Place]:
        given, place = self._prepare(args, kwargs)
        changed = declared_changes(self._propagate, given, self._name)
        terms = given.arguments, changed, None, given.body, True
        return Call(calling_site(), self._name, place.team, *terms), place


@overload
def remote(function: Callable[..., Any] | str, *, propagate: Propagate = None) -> Remote: ...
@overload
def remote(*, propagate: Propagate = None) -> Callable[[Callable[..., Any]], Remote]: ...
def remote(function: Any = None, *, propagate: Propagate = None) -> Any:
    """Makes a function, or the one at a dotted path, run on the workers. It is also a decorator.

    Args:
        propagate: how the controller learns the shapes of the result. A function gets the same
            arguments, with fake tensors. With "inspect" there is no result. With "cached", the
            default, the first call with such arguments waits for the workers.
    """
    if function is None:
        return functools.partial(Remote, propagate=propagate)
    return Remote(function, propagate)
