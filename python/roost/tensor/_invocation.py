"""A call of the user's code: its distributed arguments, and the shapes of its result."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from roost.actor._pickling import Body, dumps, unpack
from roost.actor._tensors import DistributedArgument
from roost.tensor._calls import (
    Adopt,
    Argument,
    Describe,
    Result,
    argument,
    tensors_of,
    unpack_with,
    views_among,
)
from roost.tensor._errors import calling_site, checked
from roost.tensor._handles import new_handle, note_writes
from roost.tensor._outbox import outbox
from roost.tensor._places import Place
from roost.tensor._shard import Shard
from roost.tensor._sharded import Sharded, new_sharded
from roost.tensor._specs import Facts, fake_of, faking, spec_from
from roost.tensor._tensor import Tensor, wrap

Propagate = Callable[..., Any] | str | None
_MOST_LEARNED = 4096
_NOTHING = spec_from(Facts.dense((), torch.uint8, torch.device("cpu")))


class Given:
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


def check_propagate(propagate: Propagate) -> None:
    if not (callable(propagate) or propagate in (None, "cached", "inspect")):
        raise ValueError(f"propagate is a function, 'cached' or 'inspect', not {propagate!r}")


def _propagated(propagate: Callable[..., Any], given: Given, name: str) -> _Shapes:
    with faking(f"the propagate function of {name}"):
        fakes = [fake_of(handle.spec) for handle in given.handles]
        values = [
            Shard(fake, each.layout, 0) if each.layout else fake
            for fake, each in zip(fakes, given.arguments, strict=True)
        ]
        *_, args, kwargs = unpack_with(given.body, values)
        found, leaves, tree = tensors_of(propagate(*args, **kwargs))
        views = views_among(leaves, found, fakes)
        return _Shapes(leaves, tree, [n for n, fake in enumerate(fakes) if fake._version], views)


class Invocation:
    """One call whose result stays on the workers."""

    def __init__(
        self, name: str, propagate: Propagate, given: Given, place: Place, callee: Hashable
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
        if made or self.changed:
            expected = [shapes.leaves[index] for index in made]
            numbers = [each._handle.number for each in made.values()]
            terms = calling_site(), self._name, place.team, self.kept_as
            outbox.add(place, Adopt(*terms, expected, numbers, self.changed))
        del self._kept
        outbox.pace(len(self._given.body))
        return None if shapes.tree is None else tree_unflatten(leaves, shapes.tree)

    def _learn(self) -> _Shapes:
        place = self._place
        described = outbox.ask(place, place.team.ranks[:1], Describe(self.kept_as), only)
        result, changed, views = described.get()
        shapes = _Shapes(*tree_flatten(result, lambda each: type(each) is Result), changed, views)
        self.changed = _changed(self._given, changed, self._name)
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


def _changed(given: Given, declared: Sequence[int], name: str) -> list[int]:
    for handle in given.handles:
        handle.memory.known = None
    note_writes(handles := [given.handles[index] for index in declared], name)
    for index in declared:
        if isinstance(tensor := given.found[index], Tensor):
            torch.autograd.graph.increment_version(tensor)
    return [handle.number for handle in handles]


def declared_changes(propagate: Propagate, given: Given, name: str) -> list[int]:
    """For a call whose result does not stay on the workers."""
    declared = _propagated(propagate, given, name).changed if callable(propagate) else ()
    return _changed(given, declared, name)


def only(bodies: list[Body]) -> Any:
    return checked(unpack(bodies[0]))
