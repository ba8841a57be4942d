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
from roost.actor._runtime import process, running
from roost.tensor._errors import CallSite, Failure, InputFailed
from roost.tensor._groups import Peer, WorkerGroup
from roost.tensor._operator_plans import Input, OperatorCall, fill, operator_named
from roost.tensor._specs import TensorMeta, storage_of
from roost.tensor._workers.random_replay import GeneratorHistory
from roost.tensor._workers.rendezvous import Rendezvous, lost_error
from roost.tensor._workers.transport import Transport

_CPU = torch.device("cpu")


class Store:
    """One worker's values, by the controller's numbers. All its streams share it."""

    def __init__(self, transport: Transport, rendezvous: Rendezvous, name: str) -> None:
        self.transport = transport
        self.rendezvous = rendezvous
        self.name = name
        self.values: dict[int, Any] = {}
        self.poisoned: dict[int, Failure] = {}  # By storage, which a failed command was to change.


class Command:
    """One step of a stream. If `run` raises, all that it was to make or change is poisoned."""

    def run(self, executor: Executor) -> Any:
        raise NotImplementedError

    def describe(self) -> str:
        return type(self).__name__.lower()

    def makes(self) -> Sequence[int]:
        return ()

    def changes(self) -> Sequence[int]:
        return ()


class _Operation(NamedTuple):
    call: OperatorCall
    function: Callable[..., Any]
    is_flat: bool
    """The arguments are the tensors, in order, and nothing else."""
    device: bool
    """The keyword `device` names a GPU."""


@functools.lru_cache(4096)
def _decode(wire: bytes) -> _Operation:
    call: OperatorCall = pickle.loads(wire)

    def function(*args: Any, **kwargs: Any) -> Any:  # Only to raise, as part of the operation.
        return operator_named(call.name)(*args, **kwargs)

    with contextlib.suppress(AttributeError):
        function = operator_named(call.name)
    is_flat = not call.kwargs and all(type(each) is Input for each in call.args)
    device = call.kwargs.get("device")
    return _Operation(call, function, is_flat, device is not None and device.type == "cuda")


class Executor:
    """Runs one stream on one worker."""

    def __init__(self, store: Store, is_main: bool) -> None:
        self.store = store
        self.is_main = is_main
        self.communicators: dict[tuple[Peer, ...], _core.AllReduceGroup] = {}  # The latest last.
        self.values = store.values
        self.transport = store.transport
        self.rendezvous = store.rendezvous
        # The controller bounds this: see Outbox.
        self.queue: queue.SimpleQueue[Iterable[Any] | None] = queue.SimpleQueue()
        self._gpu: torch.device | None = None
        self._history = GeneratorHistory()
        self._scope = contextlib.ExitStack()
        threading.Thread(target=self._serve, name="roost-stream", daemon=True).start()

    def get(self, number: int) -> Any:
        if type(value := self.values.get(number)) is Failure:
            raise InputFailed(value)
        if value is None:
            raise lost_error()
        poisoned = self.store.poisoned
        if poisoned and isinstance(value, torch.Tensor) and storage_of(value) in poisoned:
            raise InputFailed(poisoned[storage_of(value)])
        return value

    def get_to_change(self, number: int) -> torch.Tensor:
        tensor: torch.Tensor = self.get(number)
        if self.transport.pending_sends:
            self.transport.await_readers(tensor)
        return tensor

    def attempt(self, command: Command, action: Callable[[], Any]) -> Any:
        """Gives the action's result, or its Failure."""
        try:
            return action()
        except Exception as error:
            return self.explain(command, error)

    def explain(self, command: Command, error: BaseException) -> Failure:
        call_site = getattr(command, "call_site", None)
        return Failure.of(error, call_site, command.describe(), self.store.name)

    def index_in(self, group: WorkerGroup) -> int:
        return group.ranks.index(self.transport.own.rank)

    @contextlib.contextmanager
    def as_rank_of(self, group: WorkerGroup) -> Iterator[None]:
        """Within this, `current_rank()` gives this worker's position in the group."""
        position: Any = types.SimpleNamespace(index=self.index_in(group), extent=group.extent)
        token = running.set((process().root, position))
        try:
            yield
        finally:
            running.reset(token)

    def device_for(self, device: torch.device) -> torch.device:
        """Maps any GPU that the controller names to this proc's own.

        Each executor has a CUDA stream there.
        """
        if device.type != "cuda":
            return device
        if self._gpu is None:
            if (gpu := local_device()).type != "cuda":
                raise RuntimeError("this proc has no GPU; `roost doctor` says why")
            self._scope.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))  # type: ignore[no-untyped-call]
            self._gpu = gpu
        return self._gpu

    def empty(self, meta: TensorMeta) -> torch.Tensor:
        device = self.device_for(meta.device)
        return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)

    def conform(self, tensor: Any, meta: TensorMeta) -> torch.Tensor:
        """Gives the tensor the strides that the controller expects.

        The controller decides by those whether a later view is possible.
        """
        if tensor.shape != meta.shape or tensor.dtype != meta.dtype:
            raise ValueError(
                f"a tensor is {tensor.dtype} {tuple(tensor.shape)}, and the controller expects "
                f"{meta.dtype} {meta.shape}"
            )
        steps = zip(meta.shape, tensor.stride(), meta.strides, strict=True)
        if all(size <= 1 or ours == theirs for size, ours, theirs in steps) or 0 in meta.shape:
            return tensor  # type: ignore[no-any-return]
        return self.empty(meta).copy_(tensor)

    def fail(self, failure: Failure, made: Sequence[int], changed: Sequence[int]) -> None:
        """Puts the failure in place of the values `made`, and poisons the storage of `changed`."""
        poisoned = self.store.poisoned
        self.values.update(dict.fromkeys(made, failure))
        for number in changed:
            if isinstance(tensor := self.values.get(number), torch.Tensor):
                storage = tensor.untyped_storage()
                if poisoned.setdefault(storage._cdata, failure) is failure:
                    weakref.finalize(storage, poisoned.pop, storage._cdata, None)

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
        call_site: CallSite,
        inputs: list[int],
        scalars: Any,
        outputs: list[int],
        token: tuple[int, bool] | None,
    ) -> None:
        call, function, is_flat, names_gpu = _decode(wire)
        try:
            tensors = [self.get(number) for number in inputs]
            if call.mutated and self.transport.pending_sends:
                for position in call.mutated:
                    self.transport.await_readers(tensors[position])
            if call.promotes_to is not None:
                tensors = [each.to(call.promotes_to) for each in tensors]
            args, named = tensors, {}
            if not is_flat:
                args = fill(call.args, tensors, scalars)
                named = {key: fill(each, tensors, scalars) for key, each in call.kwargs.items()}
                if names_gpu:
                    named["device"] = self.device_for(named["device"])
            if token is None:
                result = function(*args, **named)
            else:
                device = named.get("device") or (tensors[0].device if tensors else _CPU)
                with self._history.drawing(*token, device):
                    result = function(*args, **named)
            if outputs:
                self._keep(result, call, outputs)
        except Exception as error:
            failure = Failure.of(error, call_site, call.name, self.store.name)
            self.fail(failure, outputs, [inputs[position] for position in call.mutated])

    def _keep(self, result: Any, call: OperatorCall, outputs: list[int]) -> None:
        for number, (path, meta) in zip(outputs, call.outputs, strict=True):
            tensor = result
            for index in path:
                tensor = tensor[index]
            if tensor is None:  # Torch's kernel and its fake differ on a result that nobody needs.
                tensor = self.empty(meta).zero_()
            elif (tensor.shape, tensor.stride(), tensor.dtype) != meta[:3]:
                # Only the kernel knows the size of a workspace that it keeps for the backward pass.
                is_workspace = bool(path) and meta.dtype is torch.uint8 and len(meta.shape) == 1
                if not is_workspace or tensor.shape == meta.shape:
                    tensor = self.conform(tensor.to(meta.dtype), meta)
            self.values[number] = tensor
