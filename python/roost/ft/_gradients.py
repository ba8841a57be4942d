"""Moves gradients between a model's parameters and one flat fp32 vector."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from roost.ft._devices import is_usable, keep_for_stream, stream_of
from roost.ft._tensors import dense_strides, is_distributed, local_part, shaped_like

_BUCKET_FLOATS = 1 << 18


class Layout:
    """Where this rank's part of each parameter lies in a vector."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self.parameters = list(parameters)
        parts = [local_part(parameter) for parameter in parameters]
        self.device = parts[0].device
        self.offsets = [0, *itertools.accumulate(part.numel() for part in parts)]
        self.floats = self.offsets[-1]
        # Fused optimizers assume that a gradient lies in memory as its parameter does.
        self._forms = [(part.shape, dense_strides(part)) for part in parts]

    def slot(self, vector: torch.Tensor, index: int) -> torch.Tensor:
        return vector.as_strided(*self._forms[index], self.offsets[index])


class Gradients(Layout):
    """The trained parameters, last first, as a backward pass reaches them. Tied ones count once."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._frozen: dict[str, torch.nn.Parameter] = {}
        trained = {}
        for name, parameter in model.named_parameters():
            if not is_usable(parameter.device):
                raise ValueError(f"{name} is on {parameter.device}, not on the CPU or a GPU")
            mesh = getattr(parameter, "device_mesh", None)
            if mesh is not None and mesh.device_type != parameter.device.type:
                raise ValueError(f"{name} is offloaded from its mesh; do without CPUOffloadPolicy")
            if not parameter.requires_grad:
                self._frozen[name] = parameter
            elif parameter.is_floating_point():
                trained[name] = parameter
            else:
                raise ValueError(f"{name} is {parameter.dtype}; gradients must be real")
        if not trained:
            raise ValueError("the model has no parameter that requires a gradient")
        places = {parameter.device: name for name, parameter in trained.items()}
        if len(places) > 1:
            listing = " and ".join(f"{name} is on {device}" for device, name in places.items())
            raise ValueError(f"a proc trains on one device, but {listing}")
        super().__init__(list(reversed(trained.values())))
        self.names = list(reversed(trained))
        self.with_frozen = [*self.parameters, *self._frozen.values()]
        self.collector: Collector | None = None
        if self.floats > _BUCKET_FLOATS:
            for index, parameter in enumerate(self.parameters):
                hook = functools.partial(_on_gradient, weakref.ref(self), index)
                parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def check_frozen(self) -> None:
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise RuntimeError(
                    f"{name} was unfrozen after the Replica was made, so its gradient would not "
                    "be averaged; make the Replica while it requires a gradient"
                )

    def install(self, mean: torch.Tensor, absent: Collection[int]) -> None:
        for index, parameter in enumerate(self.parameters):
            # An optimizer treats a zero gradient differently from none.
            if index not in absent:
                parameter.grad = shaped_like(parameter, self.slot(mean, index).to(parameter.dtype))


def _on_gradient(owner: weakref.ref[Gradients], index: int, parameter: object) -> None:
    if (gradients := owner()) is not None and gradients.collector is not None:
        gradients.collector.take(index)


class Collector:
    """Takes one share's gradients off the model, each as soon as it is final."""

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
        self._first_missing = 0
        self._announced = 0
        self._streams: set[int] = set()  # That have been given work on the vector.
        self._absent: list[int] = []

    def take(self, index: int) -> None:
        gradients = self._gradients
        if self._taken[index]:
            raise RuntimeError(
                f"{gradients.names[index]} got a second gradient after its share's last; pass "
                "use_reentrant=False to activation checkpointing, or last=False to share.backward"
            )
        parameter, slot = gradients.parameters[index], gradients.slot(self._vector, index)
        if parameter.grad is None:
            self._absent.append(index)
            if not self._adds:
                slot.zero_()
        else:
            gradient = _local_gradient(parameter)
            slot.add_(gradient.to(slot.dtype)) if self._adds else slot.copy_(gradient)
            parameter.grad = None
        self._streams.add(stream_of(gradients.device))
        self._taken[index] = True
        while self._first_missing < len(self._taken) and self._taken[self._first_missing]:
            self._first_missing += 1
        filled = gradients.offsets[self._first_missing]
        if filled - self._announced >= _BUCKET_FLOATS or filled == gradients.floats:
            self._announced = filled
            self._on_filled(filled, self._streams)

    def finish(self) -> list[int]:
        """Returns which parameters had no gradient."""
        for index, parameter in enumerate(self._gradients.parameters):
            if not self._taken[index] or parameter.grad is not None:
                self.take(index)
        return self._absent


def _local_gradient(parameter: Any) -> torch.Tensor:
    gradient = parameter.grad
    keep_for_stream(local_part(gradient))
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_part(gradient).to_dense()
