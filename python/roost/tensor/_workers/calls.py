"""The commands that call the user's functions and endpoints with distributed tensors."""

from __future__ import annotations

import contextvars
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from roost._common.stderr import warn
from roost.actor import Future, Port
from roost.actor._serialization.bodies import unpack
from roost.tensor._errors import CallSite, Failure, InputFailed
from roost.tensor._groups import WorkerGroup
from roost.tensor._shard import Layout, Shard, is_dtensor
from roost.tensor._specs import TensorMeta, same_memory
from roost.tensor._workers.executor import Command, Executor
from roost.tensor._workers.rendezvous import Rendezvous, rendezvous_of, wait_for_any
from roost.tensor._workers.transport import synchronize

_FIRST_PROBE_SECONDS = 0.25
_values: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("values")


class Argument(NamedTuple):
    number: int
    layout: Layout | None
    """It is set if the argument is a Sharded."""


class Result(NamedTuple):
    meta: TensorMeta
    """For a Sharded, this describes the whole tensor."""
    layout: Layout | None


def argument_at(index: int) -> Any:
    """Each distributed tensor among a call's arguments is pickled as a call of this."""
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
class UserCall(Command):
    call_site: CallSite
    name: str
    group: WorkerGroup
    arguments: list[Argument]
    changed: list[int]
    kept_as: int | None
    """The number under which the result is kept, as it is, for `Describe` and `BindResult`."""

    def describe(self) -> str:
        return self.name

    def makes(self) -> Sequence[int]:
        return () if self.kept_as is None else (self.kept_as,)

    def changes(self) -> Sequence[int]:
        return self.changed

    def _values(self, executor: Executor) -> list[Any]:
        """Gives aliases, so that the user's code cannot change the shapes that are kept."""
        values: list[Any] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        for number, layout in self.arguments:
            tensor = executor.get_to_change(number).detach()
            self._versions.append((tensor, tensor._version))
            values.append(
                Shard(tensor, layout, executor.index_in(self.group)) if layout else tensor
            )
        return values

    def _keep(self, executor: Executor, result: Any) -> None:
        if self.kept_as is not None:
            lent = [tensor for tensor, _ in self._versions]
            executor.values[self.kept_as] = result, self._written(), lent

    def _written(self) -> list[int]:
        return [n for n, (tensor, was) in enumerate(self._versions) if tensor._version != was]

    def _poison(self, executor: Executor, error: BaseException) -> InputFailed:
        """Poisons what the call was to change, and also what it has changed without saying so."""
        failure = executor.explain(self, error)
        executor.fail(
            failure, (), [*self.changed, *(self.arguments[n].number for n in self._written())]
        )
        return InputFailed(failure)


@dataclass
class Call(UserCall):
    body: bytes
    is_observed: bool
    """Whether the controller would learn of a failure, by an answer or through a tensor."""

    def run(self, executor: Executor) -> Any:
        try:
            function, args, kwargs = unpack_with(self.body, self._values(executor))
            with torch.enable_grad(), executor.as_rank_of(self.group):
                result = (function_at(function) if type(function) is str else function)(
                    *args, **kwargs
                )
        except BaseException as error:
            poisoned = self._poison(executor, error)
            if not self.is_observed:
                warn(poisoned.failure.describe())
            raise poisoned from None
        self._keep(executor, result)
        return result


@dataclass
class Forward(Command):
    """Sends the outcome of a call to a port."""

    call: Call
    port: Port[Any]

    def run(self, executor: Executor) -> None:
        with executor.as_rank_of(self.call.group):
            try:
                self.port.send(self.call.run(executor))
            except Exception as error:
                self.port.exception(executor.explain(self.call, error).as_exception())


@dataclass
class LendToActor(UserCall):
    """Holds the stream up while an actor of this proc has the tensors."""

    key: int
    probe: bytes
    """A pickled endpoint of those actors, to find out whether they still live."""

    def run(self, executor: Executor) -> None:
        values = executor.attempt(self, lambda: self._synchronized(executor))
        executor.rendezvous.put((self.key, "arguments"), values)
        try:
            result, error = self._await_outcome(executor.rendezvous)
        finally:
            executor.rendezvous.abandon((self.key, "cancelled"))
        if isinstance(values, Failure):
            raise InputFailed(values)
        if error is not None:
            raise self._poison(executor, error)
        self._keep(executor, result)

    def _await_outcome(self, rendezvous: Rendezvous) -> Any:
        """Waits for the actor.

        Its message never comes if the sending has failed, or one of the actors has ended.
        """
        outcome, cancelled = (
            rendezvous.take((self.key, name)) for name in ("outcome", "cancelled")
        )
        timeout = _FIRST_PROBE_SECONDS
        while True:
            error: BaseException | None = RuntimeError("the call was not sent")
            if not wait_for_any([outcome, cancelled], timeout):
                wait_for_any([outcome, cancelled, probe := unpack(self.probe).call()])
                error = (probe._poll() or (None, None))[1]
            if outcome._poll() is not None:
                return outcome.get()
            if error is not None:
                if not rendezvous.withdraw((self.key, "arguments")):
                    return outcome.get()
                rendezvous.abandon((self.key, "outcome"))
                return None, error
            timeout = min(2 * timeout, 10)

    def _synchronized(self, executor: Executor) -> list[Any]:
        values = self._values(executor)
        for value in values:
            synchronize(getattr(value, "tensor", value))
        return values


@dataclass
class EndpointArguments:
    """The DeferredArguments by which an actor gets the tensors of a LendToActor command."""

    pool: int
    key: int
    body: bytes
    keeps_result: bool
    _lent: Sequence[Any] = ()
    _outcome: tuple[Any, BaseException | None] = None, None

    def ready(self) -> Future[Any]:
        return rendezvous_of(self.pool).take((self.key, "arguments"))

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
        """With `rref` the error goes into the result, and nobody else gets it."""
        self._outcome = None, error
        return self.keeps_result and isinstance(error, Exception)

    def end(self) -> None:
        try:
            for value in (*self._lent, *tree_leaves(self._outcome[0])):
                if isinstance(tensor := getattr(value, "tensor", value), torch.Tensor):
                    synchronize(tensor)
        finally:
            rendezvous_of(self.pool).put((self.key, "outcome"), self._outcome)


def tensors_of(result: Any) -> tuple[list[Any], list[Any], Any]:
    """Flattens a result.

    Gives the tensors and Shards in it; all its leaves, with a Result for each of those; and its
    tree.
    """
    leaves, tree = tree_flatten(result)
    found = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor | Shard):
            value: Any = leaf
            found.append(leaf := Shard.from_dtensor(value) if is_dtensor(value) else value)
            tensor, layout = (leaf.tensor, leaf._layout) if type(leaf) is Shard else (value, None)
            meta = TensorMeta.dense(leaf.shape, TensorMeta.of(tensor).dtype, tensor.device)
            leaves[index] = Result(meta, layout)
    return found, leaves, tree


def views_among(leaves: list[Any], found: list[Any], lent: list[torch.Tensor]) -> dict[int, int]:
    """Maps each leaf that shares an argument's memory to that argument."""
    positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Result)]
    return {
        index: number
        for index, each in zip(positions, found, strict=True)
        for number, tensor in enumerate(lent)
        if same_memory(tensor, getattr(each, "tensor", each))
    }


@dataclass
class Describe(Command):
    """Tells the controller the shapes of a result that is kept."""

    kept_as: int

    def run(self, executor: Executor) -> tuple[Any, list[int], dict[int, int]]:
        result, changed, lent = executor.get(self.kept_as)
        found, leaves, tree = tensors_of(result)
        return tree_unflatten(leaves, tree), changed, views_among(leaves, found, lent)


@dataclass
class BindResult(Command):
    """Makes distributed tensors of those in a result."""

    call_site: CallSite
    name: str
    group: WorkerGroup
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

    def run(self, executor: Executor) -> None:
        result = executor.get(self.kept_as)[0]
        found = tensors_of(result)[0] if self.expected else []
        try:
            if len(found) != len(self.expected):
                raise ValueError(f"it has {len(found)} tensors, not {len(self.expected)}")
            for number, value, expected in zip(self.numbers, found, self.expected, strict=True):
                executor.values[number] = self._bind(executor, value, *expected)
        except ValueError as error:
            raise ValueError(
                f"the result is not what `propagate` has told the controller: {error}. It must be "
                "the same on all ranks, and follow from the shapes of the arguments"
            ) from None

    def _bind(
        self, executor: Executor, value: Any, meta: TensorMeta, layout: Layout | None
    ) -> torch.Tensor:
        if (value._layout if type(value) is Shard else None) != layout:
            raise ValueError("a tensor is split in another way")
        if layout is not None:
            if (layout.mesh, value._rank) != (self.group.sizes, executor.index_in(self.group)):
                raise ValueError(f"a DTensor's mesh has other sizes or ranks than {self.group}")
            value, meta = (
                value.tensor,
                TensorMeta.dense(value.tensor.shape, meta.dtype, meta.device),
            )
        if value.device.type != meta.device.type:
            raise ValueError(f"a tensor is on {value.device}, not on {meta.device}")
        synchronize(value)
        executor.device_for(meta.device)
        return executor.conform(value.detach().resolve_conj().resolve_neg(), meta)
