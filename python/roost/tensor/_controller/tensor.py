"""The distributed tensor, and the dispatch that turns torch's operators on it into commands.

The dispatch runs for each operation, so it is kept lean.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from roost.actor import ProcMesh
from roost.actor._serialization.bodies import DistributedValue, dumps
from roost.tensor._controller.communication import issue_copy, issue_reduce, refuse_gradients
from roost.tensor._controller.outbox import BATCH_COMMANDS, outbox
from roost.tensor._controller.streams import (
    Handle,
    Location,
    Storage,
    Stream,
    TensorWithHandle,
    active,
    location_for,
    new_handle,
    note_writes,
)
from roost.tensor._controller.type_errors import keep_type_errors, type_error
from roost.tensor._errors import find_call_site
from roost.tensor._operator_plans import (
    OperatorPlan,
    fill,
    has_free_scalars,
    pattern_of,
    plan_operator,
    tensors_in,
)
from roost.tensor._specs import TensorMeta, needs_values, spec_from
from roost.tensor._workers.commands import Alias, Upload
from roost.tensor._workers.random_replay import draw_token

_MAX_PLANS = 1 << 14
_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
_COPY = torch.ops.aten.copy_.default
_PLAIN = {int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout}
_plans: dict[tuple[Any, ...], OperatorPlan] = {}
locally = torch._C._DisableTorchDispatch
_collector: ContextVar[Callable[[Any], Any] | None] = ContextVar("collector", default=None)
_make_wrapper = torch.Tensor._make_wrapper_subclass
_DATA: Any = vars(torch._C.TensorBase)["data"]


class Tensor(TensorWithHandle):
    """A tensor that is on each proc of a mesh, and of which the controller has only the shape.

    Torch's own functions make these, inside `with procs.activate():`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError("make a distributed tensor with torch, inside `with procs.activate():`")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(op, args, kwargs)

    @property
    def mesh(self) -> ProcMesh:
        """The procs that hold it."""
        return self._handle.location.mesh

    @property
    def stream(self) -> Stream:
        """The stream that it belongs to."""
        return self._handle.location.stream

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Combines the ranks that differ only in these dimensions of the mesh, in their order.

        Args:
            dims: One label or several. An empty list stands for all.
            reduction: One of sum, avg, product, min, max, band, bor and bxor; or stack, which puts
                the ranks' tensors along a new first dimension.
            scatter: The first dimension has an entry for each rank, which gets only the result for
                its own.
            out: A distributed tensor to put the result in.
        """
        if not isinstance(out, Tensor | None):
            raise TypeError(f"out is a distributed tensor, not a {type(out).__name__}")
        refuse_gradients([self] if out is None else [self, out], "reduce")
        if out is None:
            return wrap(issue_reduce(self._handle, dims, reduction, scatter, None))
        issue_reduce(self._handle, dims, reduction, scatter, out._handle)
        torch.autograd.graph.increment_version(out)
        return out

    def reduce_(
        self, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
    ) -> Tensor:
        """Like `reduce`, but in place."""
        return self.reduce(dims, reduction, scatter, out=self)

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """Copies each rank's tensor to its counterpart in another mesh.

        The result belongs to `stream`, by default the active one.
        """
        return self.slice_mesh().to_mesh(mesh, stream)

    def slice_mesh(self, **dims: int | slice) -> TensorSlice:
        """Selects the tensors of some ranks, as `ProcMesh.slice` would, for `to_mesh`."""
        return TensorSlice(self, self.mesh.slice(**dims))

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Is torch's `backward`, on the tensor's own mesh if none is active."""
        # Torch's derivatives make tensors of their own, which need a mesh.
        with self.mesh.activate() if active.mesh is None else contextlib.nullcontext():
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    @property
    def data(self) -> torch.Tensor:
        """Is torch's `data`. Only a distributed tensor can be assigned to it."""
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError("the data of a distributed tensor must be a distributed tensor")
        _DATA.__set__(self, other)
        self._handle = other._handle

    def tolist(self) -> NoReturn:
        """Raises, since the values are on the workers. `roost.inspect` fetches them."""
        raise RuntimeError(needs_values("tolist()"))

    def numpy(self, *, force: bool = False) -> NoReturn:
        """Raises, since the values are on the workers. `roost.inspect` fetches them."""
        raise RuntimeError(needs_values("numpy()"))

    @staticmethod
    def _wrap(handle: Handle) -> Tensor:
        return wrap(handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied: Any = self.detach().clone().requires_grad_(self.requires_grad)
        copied.grad = None if self.grad is None else self.grad.clone()
        vars(copied).update({**vars(self), "_handle": copied._handle})
        return copied  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_distributed(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"roost.Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device}, "
            f"mesh={self._handle.location.group})"
        )

    def __format__(self, specification: str) -> str:
        if specification:
            raise RuntimeError(needs_values(f"the format {specification!r}"))
        return repr(self)


keep_type_errors(Tensor)


def wrap(handle: Handle) -> Tensor:
    spec = handle.spec
    shape, strides, dtype, device, offset, is_conj, is_neg = spec.meta
    tensor: Tensor = _make_wrapper(
        Tensor, shape, strides, offset, dtype=dtype, device=device, storage_size=spec.storage_bytes
    )
    if is_conj or is_neg:
        torch._C._set_conj(tensor, is_conj)
        torch._C._set_neg(tensor, is_neg)
    tensor._handle = handle
    return tensor


def _replace_handle(tensor: Tensor, handle: Handle) -> None:
    """Gives the tensor another shape, as after `t_()` or `resize_()`."""
    _DATA.__set__(tensor, wrap(handle))
    tensor._handle = handle


def _local_tensor_error(operation: object) -> TypeError:
    return type_error(
        f"{operation} mixes distributed tensors with a local one. Make it inside "
        "`with procs.activate():`, or send it with `roost.tensor.replicate(tensor, procs)`"
    )


class TensorSlice:
    """A distributed tensor, on only a slice of its mesh."""

    def __init__(self, tensor: Tensor, mesh: ProcMesh) -> None:
        self._tensor = tensor
        self._mesh = mesh

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """Is `Tensor.to_mesh`, from only these ranks."""
        refuse_gradients([self._tensor], "to_mesh")
        return wrap(issue_copy(self._tensor._handle, self._mesh, mesh, stream or active.stream))


def reduce_distributed(value: Any) -> Any:
    """Pickles a distributed tensor, which is possible only among the arguments of a call."""
    if (collect := _collector.get()) is None:
        raise DistributedValue(
            "a distributed tensor can be sent only as an argument of an endpoint or a remote "
            "function; get its values with `roost.inspect`"
        )
    return collect(value)


@contextlib.contextmanager
def collecting_distributed(collect: Callable[[Any], Any]) -> Iterator[None]:
    """Within this, `collect` says what each distributed tensor is pickled as."""
    token = _collector.set(collect)
    try:
        yield
    finally:
        _collector.reset(token)


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Catches the operators that have no distributed input, such as torch.zeros."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it, and wrap each call.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(op, args, kwargs)


@contextlib.contextmanager
def activating(mesh: ProcMesh | None) -> Iterator[None]:
    earlier = active.mesh
    active.move(mesh, active.stream)
    try:
        with contextlib.ExitStack() as stack:
            if mesh is not None and earlier is None:
                stack.enter_context(_Mode())  # type: ignore[no-untyped-call]
                # A backward pass for a GPU would run on another thread, where no mesh is active.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
    finally:
        active.move(earlier, active.stream)


class _NoMesh:
    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, torch makes local tensors again."""
        return activating(None)


no_mesh = _NoMesh()
"""Inside `with no_mesh.activate():`, torch makes local tensors again."""


class _HasLocalTensor(Exception):
    pass


def _scan(values: Any, key: list[Any], tensors: list[Tensor], scalars: list[Any] | None) -> None:
    """Collects the tensors and scalars in the order of `pattern_of`, and builds the plan's key.

    That has the types too, since 1, 1.0 and True are equal.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value._handle.spec)
        elif scalars is not None and (kind is float or kind is int):
            scalars.append(value)
            key.append(kind)
        elif kind in _PLAIN:
            key += kind, value if value or kind is not float else str(value)  # So are 0.0 and -0.0.
        elif isinstance(value, list | tuple):
            key += list, len(value)
            _scan(value, key, tensors, scalars)
        elif isinstance(value, torch.Tensor):
            raise _HasLocalTensor
        else:
            key.append(value)


def dispatch(op: OpOverload, args: Any, kwargs: Any) -> Any:
    tensors: list[Tensor] = []
    scalars: list[Any] | None = [] if has_free_scalars(op) else None
    parts: list[Any] = [op]
    try:
        _scan(args, parts, tensors, scalars)
        if kwargs:
            parts += kwargs
            _scan(kwargs.values(), parts, tensors, scalars)
    except _HasLocalTensor:
        return _with_local_tensors(op, args, kwargs or {})
    if not tensors:
        if active.location is None or not _makes_tensors(op, kwargs):
            return op(*args, **kwargs or {})
        parts.append(torch.get_default_dtype())
    elif scalars or not tensors[0].is_floating_point():
        parts.append(torch.get_default_dtype())
    handles = [tensor._handle for tensor in tensors]
    location = location_for(handles, op)

    known = None
    if handles and handles[0].storage.known is not None:
        known = _known_inputs(op, handles)
        if known is not None and torch.Tag.data_dependent_output in op.tags:
            return _compute(op, args, kwargs, known)
    if (plan := _plans.get(key := tuple(parts))) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = plan_operator(op, args, kwargs or {}, [each.spec for each in handles])
    if plan.is_alias:
        return _view(tensors[0], handles[0])
    results = _issue(op, plan, location, tensors, handles, scalars)
    if known is not None and all(result.numel() == 1 and result.is_cpu for result in results):
        _keep_known(plan, handles, known, results, _compute(op, args, kwargs, known))
    if len(outbox.queue) >= BATCH_COMMANDS or outbox.is_far_ahead:
        outbox.throttle()
    return fill(plan.pattern, results)


def _issue(
    op: OpOverload,
    plan: OperatorPlan,
    location: Location,
    tensors: Sequence[Tensor],
    handles: list[Handle],
    scalars: list[Any] | None,
) -> list[Tensor]:
    if plan.mutated:
        note_writes([handles[number] for number in plan.mutated], op)
        for number, spec in plan.reshaped:
            # Other tensors may have the same handle, and keep their shape.
            old = handles[number]
            handles[number] = new = new_handle(location, spec, old.storage)
            outbox.add(location, Alias(find_call_site(), new.number, old.number))
            _replace_handle(tensors[number], new)
    results, numbers = [], []
    for spec, view_of, is_input in plan.outputs:
        if view_of is None:
            handle = Handle(next(outbox.numbers), location, spec, Storage())
            results.append(wrap(handle))
        elif is_input:
            results.append(tensors[view_of])
            continue
        else:
            handle = Handle(next(outbox.numbers), location, spec, handles[view_of].storage)
            results.append(_view(tensors[view_of], handle))
        numbers.append(handle.number)
    inputs = [handle.number for handle in handles]
    token = draw_token() if plan.is_random else None
    outbox.add(location, (plan.wire, find_call_site(), inputs, scalars, numbers, token))
    return results


def _view(base: Tensor, handle: Handle) -> Tensor:
    if base.is_inference() == torch.is_inference_mode_enabled():
        return wrap(handle)
    with torch.inference_mode(base.is_inference()):  # A view is of its base's kind.
        return wrap(handle)


def _makes_tensors(op: OpOverload, kwargs: Any) -> bool:
    device = kwargs.get("device") if kwargs else None
    return op.namespace != "profiler" and (device is None or device.type != "meta")


def _with_local_tensors(op: OpOverload, args: Any, kwargs: Any) -> Any:
    found: list[torch.Tensor] = []
    patterns = pattern_of((args, tuple(kwargs.values())), found)
    handles = [each._handle for each in found if type(each) is Tensor]
    if op in _LIFTS and active.location is not None and not found[0].is_meta:
        return upload(found[0], active.location)
    if not handles:
        return op(*args, **kwargs)
    # Torch itself wraps numbers in such tensors. A copy is how a state dict is loaded.
    is_number = [(each.dim() == 0 and each.is_cpu) or op is _COPY for each in found]
    writes_first = op._schema.is_mutable and type(found[0]) is not Tensor
    if writes_first or not all(
        n or type(t) is Tensor for n, t in zip(is_number, found, strict=True)
    ):
        raise _local_tensor_error(op)
    location = location_for(handles, op)
    args, values = fill(patterns, [t if type(t) is Tensor else upload(t, location) for t in found])
    return dispatch(op, args, dict(zip(kwargs, values, strict=True)))


def upload(tensor: torch.Tensor, location: Location) -> Tensor:
    meta = TensorMeta.dense(tensor.shape, TensorMeta.of(tensor).dtype, tensor.device)
    handle = new_handle(location, spec_from(meta))
    with locally():
        values = tensor.detach().cpu().contiguous()
        if tensor.dim() == 0 and tensor.is_cpu:
            handle.storage.known = values.clone()
    outbox.add(location, Upload(find_call_site(), handle.number, dumps(values), meta.device))
    outbox.throttle(values.nbytes)
    return wrap(handle)


def _known_inputs(op: OpOverload, handles: Sequence[Handle]) -> list[torch.Tensor] | None:
    name = op._schema.name
    if torch.Tag.nondeterministic_seeded in op.tags or "empty" in name or "resize" in name:
        return None
    inputs = []
    for handle in handles:
        value, meta = handle.storage.known, handle.spec.meta
        if value is None or meta != TensorMeta.dense((), value.dtype, value.device):
            return None
        inputs.append(value.clone())
    return inputs


def _compute(op: OpOverload, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    kwargs = kwargs or {}
    args, values = fill(pattern_of((args, tuple(kwargs.values())), []), inputs)
    with locally():
        return op(*args, **dict(zip(kwargs, values, strict=True)))


def _keep_known(
    plan: OperatorPlan,
    handles: Sequence[Handle],
    inputs: Sequence[torch.Tensor],
    results: Sequence[Tensor],
    computed: Any,
) -> None:
    for number in plan.mutated:
        handles[number].storage.known = inputs[number]
    for output, result, value in zip(plan.outputs, results, tensors_in(computed), strict=True):
        if output.view_of is None:
            result._handle.storage.known = value
