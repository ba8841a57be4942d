"""Moves a share's gradients from the model into a vector, a bucket at a time."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from roost import _core
from roost.ft._devices import keep_for_stream, stream_of
from roost.ft._layout import FlatLayout
from roost.ft._tensors import as_real, for_each, is_distributed, local_part, type_of_gradient

_LEAST_BUCKET_FLOATS = 1 << 18
_MOST_BUCKETS = 32
# Taking gradients during the backward pass is not worth its time if their mean size is less.
_SMALL_PARAMETER_FLOATS = 1 << 13

_gradient_of = operator.attrgetter("grad")
_is_there = functools.partial(operator.is_not, None)
_REMEDY = (
    "Use the step's mean after the loop over step.shares(), or pass last=False to each "
    "share.backward"
)

Lend = Callable[[Sequence[object], list[int], list[int], list[int]], None]
"""Takes some gradients, with their offsets, addresses and sizes in bytes."""


class Target(NamedTuple):
    """Where a share's gradients go."""

    vector: torch.Tensor
    adds: bool = False
    on_filled: Callable[[int], None] = lambda floats: None
    """The vector is final up to there, once this thread's stream has done its work."""
    lend: Lend | None = None
    """If it is set, the gradients stay where they are, and the vector is not written."""


class _Sent(torch.Tensor):
    """Stands in for a gradient that has been taken, so that no edit of it is silently lost."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *arguments: object, **keywords: object) -> None:
        raise RuntimeError(
            f"this share's gradients were sent during its last backward pass. {_REMEDY}"
        )


def _sent(parameter: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    element = torch.empty((), dtype=dtype or parameter.dtype, device=parameter.device)
    return torch.Tensor._make_subclass(_Sent, element.expand(parameter.shape))


@dataclass
class _Share:
    target: Target
    taken: int = 0
    """How many parameters are done, from the vector's start."""
    takes_early: bool = False
    has_stand_ins: bool = False
    stream: int | None = None
    absent: list[int] = field(default_factory=list)
    rows: dict[int, list[int]] = field(default_factory=dict)


class Collector:
    """The lists here are in the order of the vector, and a *place* is an index into them.

    A hook at the end of each bucket takes all gradients that the backward pass has made so far,
    up to the first that is missing. The others are taken after the pass. All shares are treated
    alike, so that what a script sees of `.grad` does not depend on who computes which.
    """

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._share: _Share | None = None

    def plan(self, layout: FlatLayout, names: Sequence[str], sparse: Collection[str]) -> None:
        """`sparse` names the parameters whose gradients stay sparse."""
        self._layout, self._sparse = layout, sparse
        self._names = [names[index] for index in layout.order]
        self._parameters = [layout.parameters[index] for index in layout.order]
        ranges = [layout.ranges[index] for index in layout.order]
        self._offsets = [4 * start for start, _ in ranges]
        self._sizes = [4 * (end - start) for start, end in ranges]
        self._ends = [0, *(end for _, end in ranges)]
        self._usual_sizes = [each.nbytes if _is_usual(each) else None for each in self._parameters]
        self._slots: dict[int, list[torch.Tensor]] = {}  # By their vector's address.
        types = {each.dtype for each in self._parameters}
        self.is_native = layout.device.type == "cpu" and types <= {torch.float32, torch.float64}
        """Whether the core can read the gradients itself."""
        self._stand_ins: list[torch.Tensor] = []
        self._types_of_stand_ins: list[torch.dtype | None] = []
        self._place_hooks()

    def begin(self, target: Target) -> None:
        """Called before the share's last backward pass."""
        self._share = share = _Share(target)
        if self._hooks:
            # Otherwise a gradient that is there need not be final.
            share.takes_early = not self._first_with_gradient(self._parameters)
        if not (self.is_native or target.adds):
            self._layout.clear_padding(target.vector)

    def stop_taking(self) -> None:
        """Called after that pass."""
        if self._share is not None:
            self._share.takes_early = False

    def after_pass(self) -> None:
        """A small model keeps its gradients until the share ends."""
        if self._share is not None and self._layout.floats > _LEAST_BUCKET_FLOATS:
            self._take_rest(self._share)
            self._place_stand_ins()
            self._share.has_stand_ins = True

    def finish(self) -> tuple[list[int], dict[int, list[int]]]:
        """Returns which parameters had no gradient, and the rows of those that stay sparse."""
        share, self._share = self._share, None
        assert share is not None
        self._remove_stand_ins() if share.has_stand_ins else self._take_rest(share)
        return share.absent, share.rows

    def on_gradient(self, ends_bucket: bool) -> None:
        """Runs on autograd's thread, and on a GPU in the stream that has made the gradient."""
        if (share := self._share) is None or not share.takes_early:
            return
        stream = stream_of(self._layout.device)
        # Only the end of the pass makes one stream wait for the others.
        share.takes_early, share.stream = share.stream in (None, stream), stream
        if ends_bucket and share.takes_early:
            rest = map(_gradient_of, itertools.islice(self._parameters, share.taken, None))
            if given := list(itertools.takewhile(_is_there, rest)):
                self._take(share, given)

    def _take_rest(self, share: _Share) -> None:
        if name := self._first_with_gradient(self._parameters[: share.taken]):
            raise RuntimeError(
                f"{name} got a second gradient after its share's last; pass "
                "use_reentrant=False to activation checkpointing, or last=False to share.backward"
            )
        if share.taken < len(self._parameters):
            self._take(share, list(map(_gradient_of, self._parameters[share.taken :])))

    def _place_stand_ins(self) -> None:
        if (types := list(map(type_of_gradient, self._parameters))) != self._types_of_stand_ins:
            self._stand_ins = list(map(_sent, self._parameters, types))
            self._types_of_stand_ins = types
        for parameter, stand_in in zip(self._parameters, self._stand_ins, strict=True):
            parameter.grad = stand_in

    def _remove_stand_ins(self) -> None:
        """A `zero_grad` of all is harmless. Setting some to None would not drop them."""
        found = list(map(_gradient_of, self._parameters))
        are_replaced = map(operator.is_not, found, self._stand_ins)
        name = next(itertools.compress(self._names, are_replaced), None)
        if name is not None and any(map(_is_there, found)):
            raise RuntimeError(f"the .grad of {name} was set after it had been sent. {_REMEDY}")
        for parameter in self._parameters:
            parameter.grad = None

    def _place_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._layout.floats <= max(
            _LEAST_BUCKET_FLOATS, _SMALL_PARAMETER_FLOATS * len(self._parameters)
        ):
            return
        size, start = max(self._layout.floats // _MOST_BUCKETS, _LEAST_BUCKET_FLOATS), 0
        for parameter, end in zip(self._parameters, self._ends[1:], strict=True):
            ends_bucket = end - start >= size
            # On a GPU each parameter has to tell its stream.
            if parameter.requires_grad and (ends_bucket or not parameter.is_cpu):
                hook = functools.partial(_on_gradient, weakref.ref(self), ends_bucket)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
                start = end if ends_bucket else start

    def _first_with_gradient(self, parameters: list[torch.Tensor]) -> str | None:
        are_there = map(_is_there, map(_gradient_of, parameters))
        return next(itertools.compress(self._names, are_there), None)

    def _take(self, share: _Share, given: list[Any]) -> None:
        start, end = share.taken, share.taken + len(given)
        on_cpu, sizes = self._layout.device.type == "cpu", self._usual_sizes[start:end]
        # Torch has made sure that each has its parameter's shape.
        parts = [
            each
            if type(each) is torch.Tensor
            and each.layout is torch.strided
            and (each.nbytes, each.is_cpu, each.is_contiguous()) == (size, on_cpu, True)
            and not each.is_neg()
            else self._conform(share, place, each)
            for place, each, size in zip(itertools.count(start), given, sizes)
        ]
        write = self._write_natively if self.is_native else self._write_with_torch
        write(share.target, start, end, parts)
        for parameter in self._parameters[start:end]:
            parameter.grad = None
        share.taken = end
        share.target.on_filled(self._ends[end])

    def _conform(self, share: _Share, place: int, gradient: Any) -> torch.Tensor | None:
        """Makes a plain and dense tensor of any gradient, which lies as its slot does."""
        index, parameter = self._layout.order[place], self._parameters[place]
        if gradient is None:
            share.absent.append(index)
            return None
        if gradient.is_sparse and gradient.sparse_dim() == 1 and self._names[place] in self._sparse:
            share.rows[index] = gradient._indices()[0].tolist()
        keep_for_stream([local_part(gradient)])
        if is_distributed(gradient) and gradient.placements != parameter.placements:  # type: ignore[attr-defined]
            gradient = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
        part = as_real(local_part(gradient).to_dense())
        if not self.is_native:
            return part
        dtype, form = self._layout.type_of(index), self._layout.forms[index]
        is_plain = type(part) is torch.Tensor and part.is_cpu and not part.is_neg()
        if is_plain and part.dtype == dtype and (part.shape, part.stride()) == form:
            return part
        return torch.empty_strided(*form, dtype=dtype, device="cpu").copy_(part)

    def _write_natively(self, target: Target, start: int, end: int, parts: list[Any]) -> None:
        addresses = [0 if each is None else each.data_ptr() for each in parts]
        pieces = self._offsets[start:end], addresses, self._sizes[start:end]
        if target.lend is not None:
            target.lend(parts, *pieces)
        else:
            vector, ends = target.vector.view(torch.uint8), self._ends
            span = 4 * ends[start], 4 * ends[end]
            _core.gather(vector, self._layout.doubles, *span, *pieces, target.adds)

    @torch.no_grad()
    def _write_with_torch(self, target: Target, start: int, end: int, parts: list[Any]) -> None:
        if (slots := self._slots.get(address := target.vector.data_ptr())) is None:
            slots = [self._layout.slot(target.vector, index) for index in self._layout.order]
            self._slots[address] = slots
        pairs = list(zip(slots[start:end], parts, strict=True))
        if absent := [slot for slot, part in pairs if part is None]:
            # Adding zero makes a negative zero positive, as the all-reduce would.
            torch._foreach_add_(absent, 0.0) if target.adds else torch._foreach_zero_(absent)
        if parts := [part for part in parts if part is not None]:
            keep_for_stream(parts)
            slots = [slot for slot, part in pairs if part is not None]
            for_each(torch._foreach_add_ if target.adds else torch._foreach_copy_, slots, parts)


def _is_usual(parameter: torch.Tensor) -> bool:
    return parameter.is_contiguous() and not (parameter.is_complex() or is_distributed(parameter))


def _on_gradient(owner: weakref.ref[Collector], ends_bucket: bool, parameter: object) -> None:
    if (collector := owner()) is not None:
        collector.on_gradient(ends_bucket)
