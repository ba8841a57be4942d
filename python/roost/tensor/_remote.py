"""The controller's side of calling the user's code with distributed tensors."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from roost import _core
from roost.actor import Endpoint, Future, ProcMesh, ValueMesh
from roost.actor._methods import Method
from roost.actor._pickling import Body, dumps, unpack
from roost.actor._shape import Extent
from roost.actor._tensors import DistributedArgument
from roost.tensor._calls import (
    Adopt,
    Argument,
    Call,
    Describe,
    Host,
    Result,
    Visit,
    argument,
    tensors_of,
    unpack_with,
)
from roost.tensor._errors import calling_site, checked
from roost.tensor._handles import new_handle, note_writes, place_for
from roost.tensor._outbox import Route, outbox
from roost.tensor._places import Place, active, place_of
from roost.tensor._shard import Shard
from roost.tensor._sharded import Sharded, new_sharded
from roost.tensor._specs import Facts, fake_of, faking, same_memory, spec_from
from roost.tensor._team import Team
from roost.tensor._tensor import Tensor, wrap

Propagate = Callable[..., Any] | str | None
_MOST_LEARNED = 4096
_NOTHING = spec_from(Facts.dense((), torch.uint8, torch.device("cpu")))


class _Packed:
    """A value that may hold distributed tensors at any depth."""

    def __init__(self, value: Any) -> None:
        self.found: list[Tensor | Sharded] = []
        with DistributedArgument.collecting(self._collect):
            self.body = dumps(value)
        self.handles = [each._handle for each in self.found]
        self.arguments = [
            Argument(each._handle.number, getattr(each, "_layout", None)) for each in self.found
        ]

    def _collect(self, value: Tensor | Sharded) -> Any:
        self.found.append(value)
        return argument, (len(self.found) - 1,)

    def signature(self) -> Hashable:
        layouts = (each.layout for each in self.arguments)
        return hashlib.sha256(self.body).digest(), *(each.spec for each in self.handles), *layouts


class _Shapes(NamedTuple):
    """Of a result."""

    leaves: list[Any]
    tree: Any
    changed: Sequence[int] = ()
    views: Mapping[int, int] = {}
    """For leaves that share the memory of an argument."""


_learned: dict[Hashable, _Shapes] = {}


def _check_propagate(propagate: Propagate) -> None:
    if not (callable(propagate) or propagate in (None, "cached", "inspect")):
        raise ValueError(f"propagate is a function, 'cached' or 'inspect', not {propagate!r}")


def _propagated(propagate: Callable[..., Any], given: _Packed, name: str) -> _Shapes:
    with faking(f"the propagate function of {name}"):
        fakes = [fake_of(handle.spec) for handle in given.handles]
        values = [
            Shard(fake, each.layout, 0) if each.layout else fake
            for fake, each in zip(fakes, given.arguments, strict=True)
        ]
        *_, args, kwargs = unpack_with(given.body, values)
        found, leaves, tree = tensors_of(propagate(*args, **kwargs))
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Result)]
        views = {
            index: number
            for index, each in zip(places, found, strict=True)
            for number, fake in enumerate(fakes)
            if same_memory(fake, getattr(each, "tensor", each))
        }
        return _Shapes(leaves, tree, [n for n, fake in enumerate(fakes) if fake._version], views)


class _Invocation:
    """One call whose result stays on the workers."""

    def __init__(
        self, name: str, propagate: Propagate, given: _Packed, place: Place, callee: Hashable
    ) -> None:
        self._name, self._given, self._place = name, given, place
        if callable(propagate):
            self._shapes: _Shapes | None = _propagated(propagate, given, name)
        elif propagate == "inspect":
            self._shapes = _Shapes([], None)
        else:
            self._key = callee, place.team.sizes, given.signature()
            self._shapes = _learned.get(self._key)
        self.changed = _changed(given, self._shapes.changed if self._shapes else (), name)
        self._kept = new_handle(place, _NOTHING)

    @property
    def kept_as(self) -> int:
        return self._kept.number

    @property
    def is_heard(self) -> bool:
        if self._shapes is None or self.changed:
            return True
        return any(type(leaf) is Result for leaf in self._shapes.leaves)

    def result(self) -> Any:
        place, shapes = self._place, self._shapes or self._learn()
        leaves, made = list(shapes.leaves), {}
        for index, leaf in enumerate(leaves):
            if type(leaf) is Result:
                leaves[index] = made[index] = self._make(leaf)
                if index in shapes.views:
                    made[index]._handle.memory = self._given.handles[shapes.views[index]].memory
        if made:
            expected = [shapes.leaves[index] for index in made]
            numbers = [each._handle.number for each in made.values()]
            terms = calling_site(), self._name, place.team, self.kept_as
            outbox.add(place, Adopt(*terms, expected, numbers))
        del self._kept
        outbox.pace(len(self._given.body))
        return None if shapes.tree is None else tree_unflatten(leaves, shapes.tree)

    def _learn(self) -> _Shapes:
        place = self._place
        result, changed = outbox.ask(
            place, place.team.ranks[:1], Describe(self.kept_as), _only
        ).get()
        shapes = _Shapes(*tree_flatten(result, lambda each: type(each) is Result), changed)
        if len(_learned) >= _MOST_LEARNED:
            _learned.clear()
        # Other values may differ from call to call.
        if all(type(leaf) is Result or leaf is None for leaf in shapes.leaves):
            _learned[self._key] = shapes
        return shapes

    def _make(self, result: Result) -> Tensor | Sharded:
        facts, layout = result
        if layout is None:
            return wrap(new_handle(self._place, spec_from(facts)))
        return new_sharded(self._place, layout, facts.dtype, facts.device)


def _changed(given: _Packed, declared: Sequence[int], name: str) -> list[int]:
    for handle in given.handles:
        handle.memory.known = None
    note_writes(handles := [given.handles[index] for index in declared], name)
    return [handle.number for handle in handles]


def _only(bodies: list[Body]) -> Any:
    return checked(unpack(bodies[0]))


class Remote:
    """A function that runs on each proc of the active mesh, in turn with the tensor operations."""

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted path, not {function!r}")
        _check_propagate(propagate)
        self._function = function
        self._propagate = propagate
        self._name = function if isinstance(function, str) else getattr(function, "__name__", "it")
        self.__doc__ = None if isinstance(function, str) else function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The tensors in its result stay on the workers, as distributed tensors."""
        given, place = self._prepare(args, kwargs)
        invocation = _Invocation(self._name, self._propagate, given, place, None)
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
        return outbox.ask(place, place.team.ranks, command, _only)

    def choose(self, *args: Any, **kwargs: Any) -> Future[Any]:
        command, place = self._command(args, kwargs)
        rank = place.team.ranks[_core.random_id() % len(place.team.ranks)]
        return outbox.ask(place, [rank], command, _only)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """A future for each rank, in the order of the ranks."""
        command, place = self._command(args, kwargs)
        return iter([outbox.ask(place, [rank], command, _only) for rank in place.team.ranks])

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        command, place = self._command(args, kwargs)
        command.is_heard = False
        outbox.add(place, command)
        outbox.pace(len(command.body))

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[_Packed, Place]:
        given = _Packed((self._function, args, kwargs))
        return given, place_for(given.handles, f"the remote function {self._name}")

    def _command(self, args: Any, kwargs: Any) -> tuple[Call, Place]:
        given, place = self._prepare(args, kwargs)
        terms = given.arguments, _changed(given, (), self._name), None, given.body, True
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


def send_with_tensors(
    endpoint: Endpoint[..., Any], index: int | None, args: Any, kwargs: Any
) -> Visit:
    """Gives what is to be sent in place of the arguments, to all actors or the one at `index`."""
    given, name = _Packed((args, kwargs)), ".".join(endpoint._name)
    place = place_for(given.handles, name, on_any_mesh=True)
    ranks, team = endpoint._mesh._region.ranks(), place.team
    if endpoint._mesh._procs != team.crew.procs or not set(ranks) <= set(team.ranks):
        raise TypeError(
            f"a tensor is on the mesh {place.describe()}, which lacks procs of {name}; copy it "
            "over with `tensor.to_mesh(mesh)`"
        )
    called = Team(team.crew, tuple(ranks if index is None else [ranks[index]]), (), ())
    route = Route(called, place.stream_id)
    return _visit(endpoint, given, route, team, _changed(given, (), name), None)


def rref(
    endpoint: Endpoint[..., Any], args: Any, kwargs: Any, send: Callable[[Visit], None]
) -> Any:
    actors, name, method = endpoint._mesh, ".".join(endpoint._name), endpoint._method
    if method.explicit_port:
        raise ValueError(f"{name} answers through a port, so it has no rref")
    _check_propagate(method.propagate)
    given = _Packed((args, kwargs))
    procs_name, restart = actors._home
    procs = ProcMesh(procs_name, actors._procs, actors._region, None, restart)
    place = place_of(procs, active.stream)
    with place.mesh.activate():
        place_for(given.handles, name)
    invocation = _Invocation(name, method.propagate, given, place, (actors._mailbox, name))
    send(_visit(endpoint, given, place, place.team, invocation.changed, invocation.kept_as))
    return invocation.result()


def _visit(
    endpoint: Endpoint[..., Any],
    given: _Packed,
    route: Route,
    team: Team,
    changed: list[int],
    kept_as: int | None,
) -> Visit:
    probe = dumps(Endpoint(endpoint._mesh, "_answer_probe", Method(None, False, False)))
    terms = calling_site(), ".".join(endpoint._name), team, given.arguments, changed, kept_as
    with outbox.lock:
        key = next(outbox.numbers)
        outbox.add(route, Host(*terms, key, probe))
        outbox.flush()
    return Visit(team.crew.mailbox, key, given.body, kept_as is not None)
