"""Functions that run on the workers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch

from roost import _core
from roost.actor import Extent, Future, Port, ValueMesh
from roost.actor._serialization.bodies import Body, unpack
from roost.tensor._controller.invocation import (
    Invocation,
    PackedArguments,
    Propagate,
    check_propagate,
    declared_changes,
    only_result,
)
from roost.tensor._controller.outbox import outbox
from roost.tensor._controller.streams import Location, active, location_for
from roost.tensor._errors import checked, find_call_site
from roost.tensor._workers.calls import Call, Forward


def _any_rank_of(location: Location) -> int:
    return location.group.ranks[_core.random_id() % len(location.group.ranks)]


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
        """Calls it on each rank. The tensors in its result stay there, as distributed tensors."""
        given, location = self._prepare(args, kwargs)
        invocation = Invocation(self._name, self._propagate, given, location, None)
        fields = invocation.changed, invocation.kept_as, given.body, invocation.is_observed
        outbox.add(
            location, Call(find_call_site(), self._name, location.group, given.arguments, *fields)
        )
        return invocation.result()

    rref = __call__

    def call(self, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Calls it on each rank, and brings the results here."""
        command, location = self._command(args, kwargs)
        extent = Extent(location.group.labels, location.group.sizes)

        def gather(bodies: list[Body]) -> ValueMesh[Any]:
            return ValueMesh(extent, [checked(unpack(body)) for body in bodies])

        return outbox.call(location, location.group.ranks, command, gather)

    def call_one(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls it on the only rank of the mesh, and brings the result here."""
        command, location = self._command(args, kwargs)
        if len(location.group.ranks) != 1:
            raise ValueError(
                f"Can only use 'call_one' on a mesh of exactly 1 proc, and {location.group} has "
                f"{len(location.group.ranks)}; use call or choose"
            )
        return outbox.call(location, location.group.ranks, command, only_result)

    def choose(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls it on one rank, picked at random, and brings the result here."""
        command, location = self._command(args, kwargs)
        return outbox.call(location, [_any_rank_of(location)], command, only_result)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """Calls it on each rank, and gives a future for each, in the order of the ranks."""
        command, location = self._command(args, kwargs)
        return iter(
            [outbox.call(location, [rank], command, only_result) for rank in location.group.ranks]
        )

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        """Calls it on each rank, and wants no result."""
        self._send_to(None, args, kwargs, is_to_one=False)

    def _send_to(self, port: Port[Any] | None, args: Any, kwargs: Any, is_to_one: bool) -> None:
        """Implements `roost.actor.send`."""
        call, location = self._command(args, kwargs)
        call.is_observed = port is not None
        command = call if port is None else Forward(call, port)
        if is_to_one:
            outbox.call(location, [_any_rank_of(location)], command, only_result)
        else:
            outbox.add(location, command)
            outbox.throttle(len(call.body))

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[PackedArguments, Location]:
        given = PackedArguments((self._function, args, kwargs))
        return given, location_for(given.handles, f"the remote function {self._name}")

    def _command(self, args: Any, kwargs: Any) -> tuple[Call, Location]:
        given, location = self._prepare(args, kwargs)
        changed = declared_changes(self._propagate, given, self._name)
        fields = given.arguments, changed, None, given.body, True
        return Call(find_call_site(), self._name, location.group, *fields), location


@overload
def remote(function: Callable[..., Any] | str, *, propagate: Propagate = None) -> Remote: ...
@overload
def remote(*, propagate: Propagate = None) -> Callable[[Callable[..., Any]], Remote]: ...
def remote(function: Any = None, *, propagate: Propagate = None) -> Any:
    """Makes a function run on the workers. It is also a decorator.

    Args:
        function: The function, or its dotted path.
        propagate: How the controller learns the shapes of the result. A function gets the same
            arguments, with fake tensors. With "inspect" there is no result. With "cached", the
            default, the first call with such arguments waits for the workers.
    """
    if function is None:
        return functools.partial(Remote, propagate=propagate)
    return Remote(function, propagate)


def follow_manual_seed() -> None:
    """Makes `torch.manual_seed` seed the procs of the active mesh, since they draw the numbers.

    It is no operator. But under whatever name a program has it, it calls `manual_seed_all`.
    """
    seed_gpus = torch.cuda.manual_seed_all

    @functools.wraps(seed_gpus)
    def seed_all(seed: int) -> None:
        seed_gpus(seed)
        # This is not for torch.seed, which asks for numbers that differ.
        if active.mesh is not None and "manual_seed" in sys._getframe(1).f_code.co_name:
            Remote("torch.manual_seed", "inspect").broadcast(seed)

    torch.cuda.manual_seed_all = torch.cuda.random.manual_seed_all = seed_all
