"""A call of the user's code: its distributed arguments, and the shapes of its result."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from roost.actor._serialization.bodies import Body, dumps, unpack
from roost.tensor._controller.outbox import outbox
from roost.tensor._controller.sharded import Sharded, new_sharded
from roost.tensor._controller.streams import Location, new_handle, note_writes
from roost.tensor._controller.tensor import Tensor, collecting_distributed, wrap
from roost.tensor._errors import checked, find_call_site
from roost.tensor._shard import Shard
from roost.tensor._specs import TensorMeta, fake_mode, fake_of, spec_from
from roost.tensor._workers.calls import (
    Argument,
    BindResult,
    Describe,
    Result,
    argument_at,
    tensors_of,
    unpack_with,
    views_among,
)

Propagate = Callable[..., Any] | str | None
_MAX_LEARNED = 4096
_NOTHING = spec_from(TensorMeta.dense((), torch.uint8, torch.device("cpu")))


class PackedArguments:
    """A pickled value, with the distributed tensors that it holds at any depth."""

    def __init__(self, value: Any) -> None:
        self.found: list[Tensor | Sharded] = []
        with collecting_distributed(self._collect):
            self.body = dumps(value)
        self.handles = [each._handle for each in self.found]
        self.arguments = [
            Argument(each._handle.number, getattr(each, "_layout", None)) for each in self.found
        ]

    def _collect(self, value: Tensor | Sharded) -> Any:
        self.found.append(value)
        return argument_at, (len(self.found) - 1,)

    def signature(self) -> Hashable:
        layouts = (each.layout for each in self.arguments)
        return hashlib.sha256(self.body).digest(), *(each.spec for each in self.handles), *layouts


class _Shapes(NamedTuple):
    """What the controller needs to know of a result."""

    leaves: list[Any]
    tree: Any
    changed: Sequence[int] = ()
    views: Mapping[int, int] = {}
    """Maps each leaf that shares the memory of an argument to that argument."""


_learned: dict[Hashable, _Shapes] = {}


def check_propagate(propagate: Propagate) -> None:
    if not (callable(propagate) or propagate in (None, "cached", "inspect")):
        raise ValueError(f"propagate is a function, 'cached' or 'inspect', not {propagate!r}")


def _propagated(propagate: Callable[..., Any], given: PackedArguments, name: str) -> _Shapes:
    with fake_mode(f"the propagate function of {name}"):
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
        self,
        name: str,
        propagate: Propagate,
        given: PackedArguments,
        location: Location,
        callee: Hashable,
    ) -> None:
        self._name, self._given, self._location = name, given, location
        if callable(propagate):
            self._shapes: _Shapes | None = _propagated(propagate, given, name)
        elif propagate == "inspect":
            self._shapes = _Shapes([], None)
        else:
            self._key = callee, location.group.sizes, given.signature()
            self._shapes = _learned.get(self._key)
        self.changed = _changed(given, self._shapes.changed if self._shapes else (), name)
        self._kept = new_handle(location, _NOTHING)

    @property
    def kept_as(self) -> int:
        return self._kept.number

    @property
    def is_observed(self) -> bool:
        if self._shapes is None or self.changed:
            return True
        return any(type(leaf) is Result for leaf in self._shapes.leaves)

    def result(self) -> Any:
        location, shapes = self._location, self._shapes or self._learn()
        leaves, made = list(shapes.leaves), {}
        for index, leaf in enumerate(leaves):
            if type(leaf) is Result:
                leaves[index] = made[index] = self._make(leaf)
                if index in shapes.views:
                    made[index]._handle.storage = self._given.handles[shapes.views[index]].storage
        if made or self.changed:
            expected = [shapes.leaves[index] for index in made]
            numbers = [each._handle.number for each in made.values()]
            fields = find_call_site(), self._name, location.group, self.kept_as
            outbox.add(location, BindResult(*fields, expected, numbers, self.changed))
        del self._kept
        outbox.throttle(len(self._given.body))
        return None if shapes.tree is None else tree_unflatten(leaves, shapes.tree)

    def _learn(self) -> _Shapes:
        location = self._location
        described = outbox.call(
            location, location.group.ranks[:1], Describe(self.kept_as), only_result
        )
        result, changed, views = described.get()
        shapes = _Shapes(*tree_flatten(result, lambda each: type(each) is Result), changed, views)
        self.changed = _changed(self._given, changed, self._name)
        if len(_learned) >= _MAX_LEARNED:
            _learned.clear()
        # Other values may differ from call to call.
        if all(type(leaf) is Result or leaf is None for leaf in shapes.leaves):
            _learned[self._key] = shapes
        return shapes

    def _make(self, result: Result) -> Tensor | Sharded:
        meta, layout = result
        if layout is None:
            return wrap(new_handle(self._location, spec_from(meta)))
        return new_sharded(self._location, layout, meta.dtype, meta.device)


def _changed(given: PackedArguments, declared: Sequence[int], name: str) -> list[int]:
    for handle in given.handles:
        handle.storage.known = None
    note_writes(handles := [given.handles[index] for index in declared], name)
    for index in declared:
        if isinstance(tensor := given.found[index], Tensor):
            torch.autograd.graph.increment_version(tensor)
    return [handle.number for handle in handles]


def declared_changes(propagate: Propagate, given: PackedArguments, name: str) -> list[int]:
    """Gives the values that a call will change, if its result does not stay on the workers."""
    declared = _propagated(propagate, given, name).changed if callable(propagate) else ()
    return _changed(given, declared, name)


def only_result(bodies: list[Body]) -> Any:
    return checked(unpack(bodies[0]))
