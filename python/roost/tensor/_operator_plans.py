"""What is the same each time that an operator is called on tensors of the same specs.

The controller works a plan out once, with fake tensors. After that it sends only the plan's bytes,
the tensors' numbers, and the scalars that decide no shape.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from roost.tensor._specs import Spec, TensorMeta, fake_mode, fake_of, same_memory, spec_of


class Input(NamedTuple):
    """Stands for a tensor in the arguments."""

    number: int


class Scalar(NamedTuple):
    """Stands for a number in the arguments that decides no shape."""

    number: int


class Output(NamedTuple):
    spec: Spec
    view_of: int | None
    is_input: bool
    """It is the very tensor `view_of`, as from an operation in place."""


class OperatorPlan(NamedTuple):
    """The controller's half of the plan."""

    wire: bytes
    """The pickled OperatorCall."""
    pattern: Any
    """The result, with an Input for each of the outputs."""
    outputs: tuple[Output, ...]
    mutated: tuple[int, ...]
    reshaped: tuple[tuple[int, Spec], ...]
    """Inputs whose shape or strides change."""
    is_random: bool
    is_alias: bool
    """The one output is the one input again, so the workers need not hear of it."""


class OperatorCall(NamedTuple):
    """The workers' half of the plan."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[tuple[tuple[int, ...], TensorMeta], ...]
    """Each new tensor, with the indices that lead to it in the result."""
    mutated: tuple[int, ...]
    promotes_to: torch.dtype | None
    """The controller's default type, where the operator turns integers into floats."""


def fill(pattern: Any, tensors: Sequence[Any], scalars: Sequence[Any] = ()) -> Any:
    """Puts the tensors and scalars in the places of a pattern's Inputs and Scalars."""
    kind = type(pattern)
    if kind is Input:
        return tensors[pattern.number]
    if kind is Scalar:
        return scalars[pattern.number]
    if kind is list or kind is tuple:
        return kind([fill(each, tensors, scalars) for each in pattern])
    return pattern


def pattern_of(value: Any, tensors: list[Any], scalars: list[Any] | None = None) -> Any:
    """Is the inverse of `fill`. It adds what it has taken out to the lists."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Input(len(tensors) - 1)
    if scalars is not None and type(value) in (int, float):
        scalars.append(value)
        return Scalar(len(scalars) - 1)
    if isinstance(value, list | tuple):
        each = [pattern_of(item, tensors, scalars) for item in value]
        return each if isinstance(value, list) else tuple(each)
    return value


def tensors_in(value: Any) -> list[Any]:
    pattern_of(value, found := [])  # type: ignore[var-annotated]
    return found


@functools.cache
def has_free_scalars(op: OpOverload) -> bool:
    """Says whether the operator's scalars affect only the result's values.

    An optimizer changes such scalars at each step.
    """
    name = op._schema.name.removeprefix("aten::")
    return torch.Tag.pointwise in op.tags or name.startswith(("_foreach_", "fill_", "_fused_"))


def plan_operator(op: OpOverload, args: Any, kwargs: Any, specs: Sequence[Spec]) -> OperatorPlan:
    given: list[Any] = []
    scalars: list[Any] = []
    free = scalars if has_free_scalars(op) else None
    args = pattern_of(args, given, free)
    kwargs = {name: pattern_of(value, given, free) for name, value in kwargs.items()}
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise TypeError(
            "a Generator stays in its process; seed the workers' own with `torch.manual_seed`"
        )
    if op._schema.name == "aten::set_":
        raise TypeError("a distributed tensor keeps its storage; use `copy_`, or assign to `.data`")
    with fake_mode(op):
        fakes = [fake_of(spec) for spec in specs]
        named = {name: fill(value, fakes, scalars) for name, value in kwargs.items()}
        results: list[torch.Tensor] = []
        pattern = pattern_of(op(*fill(args, fakes, scalars), **named), results)
        mutated = _mutated(op, args, kwargs)
        outputs = tuple(_describe(result, fakes, mutated) for result in results)
        after = [spec_of(fake) for fake in fakes]
    if not specs and results and any(each.name == "dtype" for each in op._schema.arguments):
        kwargs["dtype"] = results[0].dtype  # The workers' default may be another.
    made = zip(_paths(pattern), outputs, strict=True)
    sent = tuple((path, each.spec.meta) for path, each in made if not each.is_input)
    name = f"{op._schema.name.replace('::', '.')}.{op._overloadname}"
    wire = pickle.dumps(
        OperatorCall(name, args, kwargs, sent, mutated, _promotion(op, specs, results))
    )
    reshaped = tuple((n, after[n]) for n in mutated if after[n] is not specs[n])
    is_alias = op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
    return OperatorPlan(
        wire,
        pattern,
        outputs,
        mutated,
        reshaped,
        torch.Tag.nondeterministic_seeded in op.tags,
        is_alias,
    )


def _promotion(
    op: OpOverload, specs: Sequence[Spec], results: Sequence[torch.Tensor]
) -> torch.dtype | None:
    types = {spec.meta.dtype for spec in specs}
    is_integral = not any(each.is_floating_point or each.is_complex for each in types)
    is_promoted = torch.Tag.pointwise in op.tags and is_integral and torch.bool not in types
    return torch.float64 if is_promoted and results and results[0].dtype is torch.float64 else None


def _paths(pattern: Any) -> Iterator[tuple[int, ...]]:
    if type(pattern) is Input:
        yield ()
    elif type(pattern) in (list, tuple):
        for index, each in enumerate(pattern):
            yield from ((index, *path) for path in _paths(each))


def _describe(
    result: torch.Tensor, inputs: Sequence[torch.Tensor], mutated: Sequence[int]
) -> Output:
    spec = spec_of(result)
    for number in mutated:
        if inputs[number] is result:
            return Output(spec, number, True)
    base = next((n for n, each in enumerate(inputs) if same_memory(each, result)), None)
    return Output(spec, base, False)


def _mutated(op: OpOverload, args: Any, kwargs: Any) -> tuple[int, ...]:
    found = []
    # The schemas of batch norm do not say that it writes.
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
    is_training = op._schema.name.endswith("batch_norm") and given.get("training") is True
    for position, parameter in enumerate(op._schema.arguments):
        is_statistic = is_training and parameter.name in ("running_mean", "running_var")
        if is_statistic or (parameter.alias_info is not None and parameter.alias_info.is_write):
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            found += value if type(value) is list else [value]
    return tuple(each.number for each in found if type(each) is Input)


def operator_named(name: str) -> Callable[..., Any]:
    operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
    return operator._op  # type: ignore[no-any-return]
