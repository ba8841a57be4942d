"""Runs one stream's commands on one worker, in order, on a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import pickle
import queue
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from roost import _core
from roost._device import local_device
from roost.actor._context import running
from roost.actor._runtime import process
from roost.tensor._errors import Failure, Site, Spoiled
from roost.tensor._forms import Input, Recipe, fill, operator_named
from roost.tensor._parcels import Courier
from roost.tensor._post import Post, lost
from roost.tensor._replay import GeneratorHistory
from roost.tensor._specs import Facts, storage_of
from roost.tensor._team import Peer, Team

_CPU = torch.device("cpu")


class Store:
    """One worker's values, by the controller's numbers. All its streams share it."""

    def __init__(self, courier: Courier, post: Post, name: str) -> None:
        self.courier = courier
        self.post = post
        self.name = name
        self.values: dict[int, Any] = {}
        self.spoiled: dict[int, Failure] = {}  # By storage, which a failed command was to change.


class Command:
    """Whatever it is to make or change is spoiled if `run` raises."""

    def run(self, lane: Lane) -> Any:
        raise NotImplementedError

    def describe(self) -> str:
        return type(self).__name__.lower()

    def makes(self) -> Sequence[int]:
        return ()

    def changes(self) -> Sequence[int]:
        return ()


class _Operation(NamedTuple):
    recipe: Recipe
    function: Callable[..., Any]
    is_flat: bool
    """The arguments are the tensors, in order, and nothing else."""
    device: bool
    """The keyword `device` names a GPU."""


@functools.lru_cache(4096)
def _decode(wire: bytes) -> _Operation:
    recipe: Recipe = pickle.loads(wire)

    def function(*args: Any, **kwargs: Any) -> Any:  # Only to raise, as part of the operation.
        return operator_named(recipe.name)(*args, **kwargs)

    with contextlib.suppress(AttributeError):
        function = operator_named(recipe.name)
    is_flat = not recipe.kwargs and all(type(each) is Input for each in recipe.args)
    device = recipe.kwargs.get("device")
    return _Operation(recipe, function, is_flat, device is not None and device.type == "cuda")


class Lane:
    def __init__(self, store: Store, is_main: bool) -> None:
        self.store = store
        self.is_main = is_main
        self.circles: dict[tuple[Peer, ...], _core.Circle] = {}  # The latest last.
        self.values = store.values
        self.courier = store.courier
        self.post = store.post
        # The controller bounds this: see Outbox.
        self.queue: queue.SimpleQueue[Iterable[Any] | None] = queue.SimpleQueue()
        self._gpu: torch.device | None = None
        self._history = GeneratorHistory()
        self._scope = contextlib.ExitStack()
        threading.Thread(target=self._serve, name="roost-stream", daemon=True).start()

    def get(self, number: int) -> Any:
        if type(value := self.values.get(number)) is Failure:
            raise Spoiled(value)
        if value is None:
            raise lost()
        spoiled = self.store.spoiled
        if spoiled and isinstance(value, torch.Tensor) and storage_of(value) in spoiled:
            raise Spoiled(spoiled[storage_of(value)])
        return value

    def get_to_change(self, number: int) -> torch.Tensor:
        tensor: torch.Tensor = self.get(number)
        if self.courier.loans:
            self.courier.await_readers(tensor)
        return tensor

    def attempt(self, command: Command, action: Callable[[], Any]) -> Any:
        """Gives the action's result, or its Failure."""
        try:
            return action()
        except Exception as error:
            return self.explain(command, error)

    def explain(self, command: Command, error: BaseException) -> Failure:
        site = getattr(command, "site", None)
        return Failure.of(error, site, command.describe(), self.store.name)

    def index_in(self, team: Team) -> int:
        return team.ranks.index(self.courier.own.rank)

    @contextlib.contextmanager
    def as_rank_of(self, team: Team) -> Iterator[None]:
        """For `current_rank()`."""
        position: Any = types.SimpleNamespace(index=self.index_in(team), extent=team.extent)
        token = running.set((process().root, position))
        try:
            yield
        finally:
            running.reset(token)

    def device_for(self, device: torch.device) -> torch.device:
        """Any GPU that the controller names is this proc's own. Each lane has a stream there."""
        if device.type != "cuda":
            return device
        if self._gpu is None:
            if (gpu := local_device()).type != "cuda":
                raise RuntimeError("this proc has no GPU; `roost doctor` says why")
            self._scope.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))  # type: ignore[no-untyped-call]
            self._gpu = gpu
        return self._gpu

    def empty(self, facts: Facts) -> torch.Tensor:
        device = self.device_for(facts.device)
        return torch.empty_strided(facts.shape, facts.strides, dtype=facts.dtype, device=device)

    def conform(self, tensor: Any, facts: Facts) -> torch.Tensor:
        """The controller decides by the strides whether a later view is possible."""
        if tensor.shape != facts.shape or tensor.dtype != facts.dtype:
            raise ValueError(
                f"a tensor is {tensor.dtype} {tuple(tensor.shape)}, and the controller expects "
                f"{facts.dtype} {facts.shape}"
            )
        steps = zip(facts.shape, tensor.stride(), facts.strides, strict=True)
        if all(size <= 1 or ours == theirs for size, ours, theirs in steps) or 0 in facts.shape:
            return tensor  # type: ignore[no-any-return]
        return self.empty(facts).copy_(tensor)

    def fail(self, failure: Failure, made: Sequence[int], changed: Sequence[int]) -> None:
        spoiled = self.store.spoiled
        self.values.update(dict.fromkeys(made, failure))
        for number in changed:
            if isinstance(tensor := self.values.get(number), torch.Tensor):
                storage = tensor.untyped_storage()
                if spoiled.setdefault(storage._cdata, failure) is failure:
                    weakref.finalize(storage, spoiled.pop, storage._cdata, None)

    def _serve(self) -> None:
        # Gradients stay enabled: no tensor here needs one, and some kernels keep less without.
        with self._scope:
            while (commands := self.queue.get()) is not None:
                self._run(commands)
                del commands

    def _run(self, commands: Iterable[Any]) -> None:
        values = self.values
        for command in commands:
            if (kind := type(command)) is int:
                values.pop(command, None)
            elif kind is tuple:
                self._operate(*command)
            else:
                try:
                    command.run(self)
                except BaseException as error:
                    failure = self.explain(command, error)
                    self.fail(failure, command.makes(), command.changes())
                vars(command).clear()  # Or the batch would keep what it has touched.

    def _operate(
        self,
        wire: bytes,
        site: Site,
        inputs: list[int],
        scalars: Any,
        outputs: list[int],
        token: tuple[int, bool] | None,
    ) -> None:
        recipe, function, is_flat, names_gpu = _decode(wire)
        try:
            tensors = [self.get(number) for number in inputs]
            if recipe.mutated and self.courier.loans:
                for position in recipe.mutated:
                    self.courier.await_readers(tensors[position])
            if recipe.promotes_to is not None:
                tensors = [each.to(recipe.promotes_to) for each in tensors]
            args, named = tensors, {}
            if not is_flat:
                args = fill(recipe.args, tensors, scalars)
                named = {key: fill(each, tensors, scalars) for key, each in recipe.kwargs.items()}
                if names_gpu:
                    named["device"] = self.device_for(named["device"])
            if token is None:
                result = function(*args, **named)
            else:
                device = named.get("device") or (tensors[0].device if tensors else _CPU)
                with self._history.drawing(*token, device):
                    result = function(*args, **named)
            if outputs:
                self._keep(result, recipe, outputs)
        except Exception as error:
            failure = Failure.of(error, site, recipe.name, self.store.name)
            self.fail(failure, outputs, [inputs[position] for position in recipe.mutated])

    def _keep(self, result: Any, recipe: Recipe, outputs: list[int]) -> None:
        for number, (path, facts) in zip(outputs, recipe.outputs, strict=True):
            tensor = result
            for index in path:
                tensor = tensor[index]
            if tensor is None:  # Torch's kernel and its fake differ on a result that nobody needs.
                tensor = self.empty(facts).zero_()
            elif (tensor.shape, tensor.stride(), tensor.dtype) != facts[:3]:
                # Only the kernel knows the size of a workspace that it keeps for the backward pass.
                is_workspace = bool(path) and facts.dtype is torch.uint8 and len(facts.shape) == 1
                if not is_workspace or tensor.shape == facts.shape:
                    tensor = self.conform(tensor.to(facts.dtype), facts)
            self.values[number] = tensor
