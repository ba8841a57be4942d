"""Moves gradients between a replica's parameters and one flat vector."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from roost.ft._devices import is_usable, keep_for_stream, stream_of
from roost.ft._state.internal import InternalState
from roost.ft._state.parameters import Parameters
from roost.ft._tensors import as_real, dense_strides, is_distributed, local_part, shaped_like

_BUCKET_FLOATS = 1 << 18


class FlatLayout:
    """Where this rank's part of each parameter lies in a vector of fp32.

    Those of fp64 come last, and take two floats for each element. A complex one is two real ones.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], keeps_doubles: bool = True) -> None:
        self.parameters = list(parameters)
        parts = [as_real(local_part(parameter)) for parameter in parameters]
        self.device = parts[0].device
        self._is_double = [keeps_doubles and part.dtype == torch.float64 for part in parts]
        self.order = sorted(range(len(parts)), key=self._is_double.__getitem__)
        self.ranges = [(0, 0)] * len(parts)
        self.floats = self.singles = self.doubles = 0
        for index in self.order:
            count, is_double = parts[index].numel(), self._is_double[index]
            start = self.floats + (self.floats % 2 if is_double else 0)
            self.floats = start + count * (1 + is_double)
            self.ranges[index] = (start, self.floats)
            self.singles += count * (not is_double)
            self.doubles += count * is_double
        # Fused optimizers assume that a gradient lies in memory as its parameter does.
        self._forms = [(part.shape, dense_strides(part)) for part in parts]

    def slot(self, vector: torch.Tensor, index: int) -> torch.Tensor:
        if self._is_double[index]:
            return self.flat_slot(vector, index).as_strided(*self._forms[index])
        return vector.as_strided(*self._forms[index], self.ranges[index][0])

    def flat_slot(self, vector: torch.Tensor, index: int) -> torch.Tensor:
        floats = vector[slice(*self.ranges[index])]
        return floats.view(torch.float64) if self._is_double[index] else floats

    def typed(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """Splits a vector into its part of fp32 and, if there is one, its part of fp64."""
        if not self.doubles:
            return [vector]
        return [
            vector[: self.singles],
            vector[self.floats - 2 * self.doubles :].view(torch.float64),
        ]

    def clear_padding(self, vector: torch.Tensor) -> None:
        if self.doubles:
            vector[self.singles : self.floats - 2 * self.doubles] = 0


class Gradients(FlatLayout):
    """Lays out all parameters that have ever been trained, in the order of a backward pass."""

    def __init__(self, parameters: Parameters, internal: InternalState) -> None:
        self.all = parameters
        self.collector: GradientCollector | None = None
        self._internal = internal
        self._hooked: set[str] = set()
        self._signature: object = None
        self.names: list[str] = []
        for name, parameter in parameters.by_name.items():
            _check(name, parameter)
        if not parameters.wanted():
            raise ValueError("the model has no parameter that requires a gradient")
        self.update()

    def update(self) -> bool:
        """Adds newly unfrozen parameters. Returns whether the layout may have changed."""
        if (signature := self.all.signature()) == self._signature:
            return False
        self._internal["trained"] = tuple(sorted(self.all.wanted().union(self.names)))
        self.lay_out()
        self._signature = signature
        return True

    def lay_out(self) -> None:
        """Called again after the state has been restored, or the modules have been reordered."""
        self._signature = None
        wanted = set(self._internal.get("trained") or self.names)
        trained = {name: each for name, each in self.all.by_name.items() if name in wanted}
        places = {parameter.device: name for name, parameter in trained.items()}
        if len(places) > 1:
            listing = " and ".join(f"{name} is on {device}" for device, name in places.items())
            raise ValueError(f"a proc trains on one device, but {listing}")
        for name, parameter in trained.items():
            if parameter.layout != torch.strided:
                raise ValueError(f"{name} is sparse; train a dense parameter, with a mask")
        super().__init__(list(reversed(trained.values())))
        self.names = list(reversed(trained))
        self.indices = {name: index for index, name in enumerate(self.names)}
        self.sparse = {self.indices.get(name) for name in self.all.with_sparse_gradients()}
        names = self.all.names
        self._frozen = {names[id(p)]: p for p in self.all.of_model() if names[id(p)] not in wanted}
        self.with_frozen = [*self.parameters, *self._frozen.values()]
        if self.floats > _BUCKET_FLOATS:
            for name in trained.keys() - self._hooked:
                self._add_hook(name, trained[name])

    def clear(self) -> None:
        for parameter in self.with_frozen:
            parameter.grad = None

    def check_frozen(self) -> None:
        for name, parameter in self._frozen.items():
            if parameter.requires_grad or parameter.grad is not None:
                raise RuntimeError(
                    f"{name} was unfrozen inside a share, so its gradient would not be averaged; "
                    "unfreeze it outside the loop over step.shares()"
                )

    def install(
        self, mean: torch.Tensor, absent: Collection[int], rows: Mapping[int, list[int]]
    ) -> None:
        for index, parameter in enumerate(self.parameters):
            # An optimizer treats a zero gradient differently from none.
            if index in absent:
                continue
            gradient = self.slot(mean, index)
            if parameter.is_complex():
                pairs, gradient = gradient, torch.empty_like(local_part(parameter))
                torch.view_as_real(gradient).copy_(pairs)
            gradient = gradient.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)
            if index in rows:
                chosen = torch.tensor(rows[index], dtype=torch.int64, device=self.device)
                gradient = torch.sparse_coo_tensor(
                    chosen[None], gradient[chosen], gradient.shape, check_invariants=False
                )
            parameter.grad = shaped_like(parameter, gradient)

    def _add_hook(self, name: str, parameter: Any) -> None:
        if parameter.requires_grad:
            hook = functools.partial(_on_gradient, weakref.ref(self), name)
            parameter.register_post_accumulate_grad_hook(hook)
            self._hooked.add(name)


def _check(name: str, parameter: torch.Tensor) -> None:
    if not is_usable(parameter.device):
        raise ValueError(f"{name} is on {parameter.device}, not on the CPU or a GPU")
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is not None and mesh.device_type != parameter.device.type:
        raise ValueError(f"{name} is offloaded from its mesh; do without CPUOffloadPolicy")


def _on_gradient(owner: weakref.ref[Gradients], name: str, parameter: object) -> None:
    if (gradients := owner()) is not None and gradients.collector is not None:
        gradients.collector.take(gradients.indices[name])


class GradientCollector:
    """Moves one share's gradients from the model into a vector, each as soon as it is final."""

    def __init__(
        self,
        gradients: Gradients,
        vector: torch.Tensor,
        on_filled: Callable[[int, Collection[int]], None] = lambda floats, streams: None,
        adds: bool = False,
    ) -> None:
        self._gradients = gradients
        self._vector = vector
        self._on_filled = on_filled
        self._adds = adds
        self._taken = [False] * len(gradients.parameters)
        self._missing = list(reversed(gradients.order))
        self._filled = self._announced = 0
        self._streams: set[int] = set()  # That have been given work on the vector.
        self._absent: list[int] = []
        self._rows: dict[int, list[int]] = {}
        if gradients.doubles:
            gradients.clear_padding(vector)
            self._streams.add(stream_of(gradients.device))

    def take(self, index: int) -> None:
        gradients = self._gradients
        if self._taken[index]:
            raise RuntimeError(
                f"{gradients.names[index]} got a second gradient after its share's last; pass "
                "use_reentrant=False to activation checkpointing, or last=False to share.backward"
            )
        parameter, slot = gradients.parameters[index], gradients.slot(self._vector, index)
        if (given := parameter.grad) is None:
            self._absent.append(index)
            if not self._adds:
                slot.zero_()
        else:
            if index in gradients.sparse and given.is_sparse and given.sparse_dim() == 1:
                self._rows[index] = given._indices()[0].tolist()
            gradient = _local_gradient(parameter)
            slot.add_(gradient.to(slot.dtype)) if self._adds else slot.copy_(gradient)
            parameter.grad = None
        self._streams.add(stream_of(gradients.device))
        self._taken[index] = True
        while self._missing and self._taken[self._missing[-1]]:
            self._filled = gradients.ranges[self._missing.pop()][1]
        if self._filled - self._announced >= _BUCKET_FLOATS or not self._missing:
            self._announced = self._filled
            self._on_filled(self._filled, self._streams)

    def finish(self) -> tuple[list[int], dict[int, list[int]]]:
        """Returns which parameters had no gradient, and the rows of those that stay sparse."""
        for index, parameter in enumerate(self._gradients.parameters):
            if not self._taken[index] or parameter.grad is not None:
                self.take(index)
        return self._absent, self._rows


def _local_gradient(parameter: Any) -> torch.Tensor:
    gradient = parameter.grad
    keep_for_stream(local_part(gradient))
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return as_real(local_part(gradient).to_dense())
