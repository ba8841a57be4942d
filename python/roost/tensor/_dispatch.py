"""Turns torch's operators into commands. All of it runs for each operation, so it is kept lean."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from roost.actor import ProcMesh
from roost.actor._pickling import dumps
from roost.tensor._commands import Alias, Upload
from roost.tensor._errors import calling_site
from roost.tensor._forms import Form, fill, has_free_scalars, pattern_of, tensors_in, work_out
from roost.tensor._handles import Handle, Memory, new_handle, note_writes, place_for
from roost.tensor._outbox import BATCH_COMMANDS, outbox
from roost.tensor._places import Place, active
from roost.tensor._replay import draw_token
from roost.tensor._specs import Facts, spec_from
from roost.tensor._tensor import Tensor, become, local_tensor_error, wrap

_MOST_FORMS = 1 << 14
_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
_COPY = torch.ops.aten.copy_.default
_PLAIN = {int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout}
_forms: dict[tuple[Any, ...], Form] = {}
locally = torch._C._DisableTorchDispatch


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


class _HasLocalTensor(Exception):
    pass


def _scan(values: Any, key: list[Any], tensors: list[Tensor], scalars: list[Any] | None) -> None:
    """In the order of pattern_of. The key has the types, since 1, 1.0 and True are equal."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value._handle.spec)
        elif scalars is not None and (kind is float or kind is int):
            scalars.append(value)
            key.append(kind)
        elif kind in _PLAIN:
            key += kind, value if value or kind is not float else str(value)  # And 0.0 and -0.0.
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
        if active.place is None or not _makes_tensors(op, kwargs):
            return op(*args, **kwargs or {})
        parts.append(torch.get_default_dtype())
    elif scalars or not tensors[0].is_floating_point():
        parts.append(torch.get_default_dtype())
    handles = [tensor._handle for tensor in tensors]
    place = place_for(handles, op)

    known = None
    if handles and handles[0].memory.known is not None:
        known = _known_inputs(op, handles)
        if known is not None and torch.Tag.data_dependent_output in op.tags:
            return _compute(op, args, kwargs, known)
    if (form := _forms.get(key := tuple(parts))) is None:
        if len(_forms) >= _MOST_FORMS:
            _forms.clear()
        form = _forms[key] = work_out(op, args, kwargs or {}, [each.spec for each in handles])
    if form.is_alias:
        return _view(tensors[0], handles[0])
    results = _issue(op, form, place, tensors, handles, scalars)
    if known is not None and all(result.numel() == 1 and result.is_cpu for result in results):
        _keep_known(form, handles, known, results, _compute(op, args, kwargs, known))
    if len(outbox.queue) >= BATCH_COMMANDS or outbox.is_far_ahead:
        outbox.pace()
    return fill(form.pattern, results)


def _issue(
    op: OpOverload,
    form: Form,
    place: Place,
    tensors: Sequence[Tensor],
    handles: list[Handle],
    scalars: list[Any] | None,
) -> list[Tensor]:
    if form.mutated:
        note_writes([handles[number] for number in form.mutated], op)
        for number, spec in form.reshaped:
            # Other tensors may have the same handle, and keep their shape.
            old = handles[number]
            handles[number] = new = new_handle(place, spec, old.memory)
            outbox.add(place, Alias(calling_site(), new.number, old.number))
            become(tensors[number], new)
    results, numbers = [], []
    for spec, view_of, is_input in form.outputs:
        if view_of is None:
            handle = Handle(next(outbox.numbers), place, spec, Memory())
            results.append(wrap(handle))
        elif is_input:
            results.append(tensors[view_of])
            continue
        else:
            handle = Handle(next(outbox.numbers), place, spec, handles[view_of].memory)
            results.append(_view(tensors[view_of], handle))
        numbers.append(handle.number)
    inputs = [handle.number for handle in handles]
    token = draw_token() if form.is_random else None
    outbox.add(place, (form.wire, calling_site(), inputs, scalars, numbers, token))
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
    if op in _LIFTS and active.place is not None and not found[0].is_meta:
        return upload(found[0], active.place)
    if not handles:
        return op(*args, **kwargs)
    # Torch itself wraps numbers in such tensors. A copy is how a state dict is loaded.
    is_number = [(each.dim() == 0 and each.is_cpu) or op is _COPY for each in found]
    writes_first = op._schema.is_mutable and type(found[0]) is not Tensor
    if writes_first or not all(
        n or type(t) is Tensor for n, t in zip(is_number, found, strict=True)
    ):
        raise local_tensor_error(op)
    place = place_for(handles, op)
    args, values = fill(patterns, [t if type(t) is Tensor else upload(t, place) for t in found])
    return dispatch(op, args, dict(zip(kwargs, values, strict=True)))


def upload(tensor: torch.Tensor, place: Place) -> Tensor:
    facts = Facts.dense(tensor.shape, Facts.of(tensor).dtype, tensor.device)
    handle = new_handle(place, spec_from(facts))
    with locally():
        values = tensor.detach().cpu().contiguous()
        if tensor.dim() == 0 and tensor.is_cpu:
            handle.memory.known = values.clone()
    outbox.add(place, Upload(calling_site(), handle.number, dumps(values), facts.device))
    outbox.pace(values.nbytes)
    return wrap(handle)


def _known_inputs(op: OpOverload, handles: Sequence[Handle]) -> list[torch.Tensor] | None:
    name = op._schema.name
    if torch.Tag.nondeterministic_seeded in op.tags or "empty" in name or "resize" in name:
        return None
    inputs = []
    for handle in handles:
        value, facts = handle.memory.known, handle.spec.facts
        if value is None or facts != Facts.dense((), value.dtype, value.device):
            return None
        inputs.append(value.clone())
    return inputs


def _compute(op: OpOverload, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    kwargs = kwargs or {}
    args, values = fill(pattern_of((args, tuple(kwargs.values())), []), inputs)
    with locally():
        return op(*args, **dict(zip(kwargs, values, strict=True)))


def _keep_known(
    form: Form,
    handles: Sequence[Handle],
    inputs: Sequence[torch.Tensor],
    results: Sequence[Tensor],
    computed: Any,
) -> None:
    for number in form.mutated:
        handles[number].memory.known = inputs[number]
    for output, result, value in zip(form.outputs, results, tensors_in(computed), strict=True):
        if output.view_of is None:
            result._handle.memory.known = value
