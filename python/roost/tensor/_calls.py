"""The workers' side of calling the user's code with distributed tensors."""

from __future__ import annotations

import contextvars
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from roost.actor import Future, Port
from roost.actor._pickling import unpack
from roost.tensor._errors import Failure, Site, Spoiled
from roost.tensor._lane import Command, Lane
from roost.tensor._parcels import settle
from roost.tensor._post import Post, any_comes, post_of
from roost.tensor._shard import Layout, Shard, is_dtensor
from roost.tensor._specs import Facts, same_memory
from roost.tensor._team import Team

_FIRST_PROBE_SECONDS = 0.25
_values: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("values")


class Argument(NamedTuple):
    number: int
    layout: Layout | None
    """If it is a Sharded."""


class Result(NamedTuple):
    facts: Facts
    """If it is a Sharded, of the whole."""
    layout: Layout | None


def argument(index: int) -> Any:
    """What a distributed tensor is pickled as."""
    return _values.get()[index]


def unpack_with(body: bytes, values: Sequence[Any]) -> Any:
    token = _values.set(values)
    try:
        return unpack(body)
    finally:
        _values.reset(token)


def function_at(path: str) -> Callable[..., Any]:
    parts = path.split(".")
    found: Any = importlib.import_module(parts[0])
    for end, name in enumerate(parts[1:], 2):
        found = getattr(found, name, None) or importlib.import_module(".".join(parts[:end]))
    return found  # type: ignore[no-any-return]


@dataclass
class Calling(Command):
    site: Site
    name: str
    team: Team
    arguments: list[Argument]
    changed: list[int]
    kept_as: int | None
    """The number under which the result is kept, as it is, for `Describe` and `Adopt`."""

    def describe(self) -> str:
        return self.name

    def makes(self) -> Sequence[int]:
        return () if self.kept_as is None else (self.kept_as,)

    def changes(self) -> Sequence[int]:
        return self.changed

    def _values(self, lane: Lane) -> list[Any]:
        """The user's code may change their contents, but not the shapes that the controller has."""
        values: list[Any] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        for number, layout in self.arguments:
            tensor = lane.get_to_change(number).detach()
            self._versions.append((tensor, tensor._version))
            values.append(Shard(tensor, layout, lane.index_in(self.team)) if layout else tensor)
        return values

    def _keep(self, lane: Lane, result: Any) -> None:
        if self.kept_as is not None:
            lent = [tensor for tensor, _ in self._versions]
            lane.values[self.kept_as] = result, self._written(), lent

    def _written(self) -> list[int]:
        return [n for n, (tensor, was) in enumerate(self._versions) if tensor._version != was]

    def _spoil(self, lane: Lane, error: BaseException) -> Spoiled:
        """Also what it has changed without saying so."""
        failure = lane.explain(self, error)
        lane.fail(
            failure, (), [*self.changed, *(self.arguments[n].number for n in self._written())]
        )
        return Spoiled(failure)


@dataclass
class Call(Calling):
    body: bytes
    is_heard: bool
    """The controller learns of a failure, by an answer or through a tensor."""

    def run(self, lane: Lane) -> Any:
        try:
            function, args, kwargs = unpack_with(self.body, self._values(lane))
            with torch.enable_grad(), lane.as_rank_of(self.team):
                result = (function_at(function) if type(function) is str else function)(
                    *args, **kwargs
                )
        except BaseException as error:
            spoiled = self._spoil(lane, error)
            if not self.is_heard:
                print(f"roost: {spoiled.failure.describe()}", file=sys.stderr, flush=True)
            raise spoiled from None
        self._keep(lane, result)
        return result


@dataclass
class Forward(Command):
    """Sends the outcome of a call to a port."""

    call: Call
    port: Port[Any]

    def run(self, lane: Lane) -> None:
        with lane.as_rank_of(self.call.team):
            try:
                self.port.send(self.call.run(lane))
            except Exception as error:
                self.port.exception(lane.explain(self.call, error).as_exception())


@dataclass
class Host(Calling):
    """Holds the stream up while an actor of this proc has the tensors."""

    key: int
    probe: bytes
    """An endpoint of those actors."""

    def run(self, lane: Lane) -> None:
        values = lane.attempt(self, lambda: self._settled(lane))
        lane.post.put((self.key, "arguments"), values)
        try:
            result, error = self._await_outcome(lane.post)
        finally:
            lane.post.abandon((self.key, "cancelled"))
        if isinstance(values, Failure):
            raise Spoiled(values)
        if error is not None:
            raise self._spoil(lane, error)
        self._keep(lane, result)

    def _await_outcome(self, post: Post) -> Any:
        """The message never comes if its sending has failed, or one of its actors has ended."""
        outcome, cancelled = (post.take((self.key, name)) for name in ("outcome", "cancelled"))
        patience = _FIRST_PROBE_SECONDS
        while True:
            error: BaseException | None = RuntimeError("the call was not sent")
            if not any_comes([outcome, cancelled], patience):
                any_comes([outcome, cancelled, probe := unpack(self.probe).call()])
                error = (probe._poll() or (None, None))[1]
            if outcome._poll() is not None:
                return outcome.get()
            if error is not None:
                if not post.withdraw((self.key, "arguments")):
                    return outcome.get()
                post.abandon((self.key, "outcome"))
                return None, error
            patience = min(2 * patience, 10)

    def _settled(self, lane: Lane) -> list[Any]:
        values = self._values(lane)
        for value in values:
            settle(getattr(value, "tensor", value))
        return values


@dataclass
class Visit:
    """Takes the place of an endpoint's arguments, on the actor's thread. See Host."""

    crew: int
    key: int
    body: bytes
    keeps_result: bool
    _lent: Sequence[Any] = ()
    _outcome: tuple[Any, BaseException | None] = None, None

    def ready(self) -> Future[Any]:
        return post_of(self.crew).take((self.key, "arguments"))

    def arguments(self, ready: Future[Any]) -> Any:
        outcome = ready._poll()
        assert outcome is not None
        values, error = outcome
        if error is not None or isinstance(values, Failure):
            raise error or values.as_exception()
        self._lent = values
        return unpack_with(self.body, values)

    def keep(self, result: Any) -> None:
        self._outcome = result if self.keeps_result else None, None

    def fail(self, error: BaseException) -> bool:
        """True if the error is the result's, and nobody else's."""
        self._outcome = None, error
        return self.keeps_result and isinstance(error, Exception)

    def end(self) -> None:
        try:
            for value in (*self._lent, *tree_leaves(self._outcome[0])):
                if isinstance(tensor := getattr(value, "tensor", value), torch.Tensor):
                    settle(tensor)
        finally:
            post_of(self.crew).put((self.key, "outcome"), self._outcome)


def tensors_of(result: Any) -> tuple[list[Any], list[Any], Any]:
    """The tensors and Shards in it; all its leaves, with a Result for each of those; its tree."""
    leaves, tree = tree_flatten(result)
    found = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor | Shard):
            value: Any = leaf
            found.append(leaf := Shard.from_dtensor(value) if is_dtensor(value) else value)
            tensor, layout = (leaf.tensor, leaf._layout) if type(leaf) is Shard else (value, None)
            facts = Facts.dense(leaf.shape, Facts.of(tensor).dtype, tensor.device)
            leaves[index] = Result(facts, layout)
    return found, leaves, tree


def views_among(leaves: list[Any], found: list[Any], lent: list[torch.Tensor]) -> dict[int, int]:
    """For each leaf that shares an argument's memory, that argument."""
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Result)]
    return {
        index: number
        for index, each in zip(places, found, strict=True)
        for number, tensor in enumerate(lent)
        if same_memory(tensor, getattr(each, "tensor", each))
    }


@dataclass
class Describe(Command):
    kept_as: int

    def run(self, lane: Lane) -> tuple[Any, list[int], dict[int, int]]:
        result, changed, lent = lane.get(self.kept_as)
        found, leaves, tree = tensors_of(result)
        return tree_unflatten(leaves, tree), changed, views_among(leaves, found, lent)


@dataclass
class Adopt(Command):
    """Makes distributed tensors of those in a result."""

    site: Site
    name: str
    team: Team
    kept_as: int
    expected: list[Result]
    numbers: list[int]
    changed: list[int]

    def describe(self) -> str:
        return self.name

    def makes(self) -> Sequence[int]:
        return self.numbers

    def changes(self) -> Sequence[int]:
        return self.changed

    def run(self, lane: Lane) -> None:
        result = lane.get(self.kept_as)[0]
        found = tensors_of(result)[0] if self.expected else []
        try:
            if len(found) != len(self.expected):
                raise ValueError(f"it has {len(found)} tensors, not {len(self.expected)}")
            for number, value, expected in zip(self.numbers, found, self.expected, strict=True):
                lane.values[number] = self._adopt(lane, value, *expected)
        except ValueError as error:
            raise ValueError(
                f"the result is not what `propagate` has told the controller: {error}. It must be "
                "the same on all ranks, and follow from the shapes of the arguments"
            ) from None

    def _adopt(self, lane: Lane, value: Any, facts: Facts, layout: Layout | None) -> torch.Tensor:
        if (value._layout if type(value) is Shard else None) != layout:
            raise ValueError("a tensor is split in another way")
        if layout is not None:
            if (layout.mesh, value._rank) != (self.team.sizes, lane.index_in(self.team)):
                raise ValueError(f"a DTensor's mesh has other sizes or ranks than {self.team}")
            value, facts = value.tensor, Facts.dense(value.tensor.shape, facts.dtype, facts.device)
        if value.device.type != facts.device.type:
            raise ValueError(f"a tensor is on {value.device}, not on {facts.device}")
        settle(value)
        lane.device_for(facts.device)
        return lane.conform(value.detach().resolve_conj().resolve_neg(), facts)
