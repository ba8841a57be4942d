"""Which of a replica's parameters are trained, and how they get their agreed gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from roost.ft._collector import Collector
from roost.ft._devices import is_usable
from roost.ft._layout import FlatLayout
from roost.ft._state.internal import InternalState
from roost.ft._state.parameters import Parameters
from roost.ft._tensors import for_each, local_parts, shaped_like, type_of_gradient


class Gradients(FlatLayout):
    """Lays out all parameters that have ever been trained, in the order of a backward pass."""

    def __init__(self, parameters: Parameters, internal: InternalState) -> None:
        self.all = parameters
        self.collector = Collector()
        self._internal = internal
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
        names = self.all.names
        self._frozen = {names[id(p)]: p for p in self.all.of_model() if names[id(p)] not in wanted}
        self.with_frozen = [*self.parameters, *self._frozen.values()]
        self.collector.plan(self, self.names, self.all.with_sparse_gradients())
        self._views: _Views | None = None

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
        types = list(map(type_of_gradient, self.parameters))
        if self._views is None or not self._views.are_of(mean, types):
            self._views = _Views(self, mean, types)
        gradients: list[Any] = self._views.gradients()
        for index, numbers in rows.items():
            chosen, dense = (
                torch.tensor(numbers, dtype=torch.int64, device=self.device),
                gradients[index],
            )
            gradients[index] = torch.sparse_coo_tensor(
                chosen[None], dense[chosen], dense.shape, check_invariants=False
            )
        for index in absent:  # An optimizer treats a zero gradient differently from none.
            gradients[index] = None
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient


class _Views:
    """A vector's slots as gradients. Making them would cost more than the rest of a step."""

    def __init__(self, layout: FlatLayout, vector: torch.Tensor, types: list[torch.dtype]) -> None:
        self._parameters, self._types, self._address = layout.parameters, types, vector.data_ptr()
        self._slots = layout.slots(vector)
        self._wanted = [
            kind or each.dtype for kind, each in zip(types, self._parameters, strict=True)
        ]
        self._to_convert = [
            i for i, slot in enumerate(self._slots) if slot.dtype != self._wanted[i]
        ]
        self._gradients = [
            slot if each.is_complex() else shaped_like(each, slot)
            for each, slot in zip(self._parameters, self._slots, strict=True)
        ]
        self._places = self._look()

    def are_of(self, vector: torch.Tensor, types: list[torch.dtype]) -> bool:
        """A script may have given one of them other memory, through `.grad.data`."""
        is_same = vector.data_ptr() == self._address and types == self._types
        return is_same and self._look() == self._places

    def gradients(self) -> list[torch.Tensor]:
        if not self._to_convert:
            return self._gradients.copy()
        gradients, targets = self._gradients.copy(), []
        parts = local_parts([self._parameters[index] for index in self._to_convert])
        for index, part in zip(self._to_convert, parts, strict=True):
            local = torch.empty_like(part, dtype=self._wanted[index])
            targets.append(torch.view_as_real(local) if local.is_complex() else local)
            gradients[index] = shaped_like(self._parameters[index], local)
        for_each(torch._foreach_copy_, targets, [self._slots[index] for index in self._to_convert])
        return gradients

    def _look(self) -> tuple[list[int], list[tuple[int, ...]]]:
        parts = local_parts(self._gradients)
        return list(map(torch.Tensor.data_ptr, parts)), list(map(torch.Tensor.stride, parts))


def _check(name: str, parameter: torch.Tensor) -> None:
    if not is_usable(parameter.device):
        raise ValueError(f"{name} is on {parameter.device}, not on the CPU or a GPU")
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is not None and mesh.device_type != parameter.device.type:
        raise ValueError(f"{name} is offloaded from its mesh; do without CPUOffloadPolicy")
