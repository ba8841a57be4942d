"""Moves gradients between a model's parameters and one flat fp32 vector."""

from __future__ import annotations

import array
import hashlib
import math
from collections.abc import Collection

import torch

_SAMPLES = 16


class GradientLayout:
    """Where each parameter lies in the vector. A tied parameter is there once."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters: list[torch.nn.Parameter] = []
        self._frozen: dict[str, torch.nn.Parameter] = {}
        for name, parameter in model.named_parameters():
            if parameter.device.type != "cpu":
                raise ValueError(f"{name} is on {parameter.device}; Roost trains on the CPU only")
            if not parameter.requires_grad:
                self._frozen[name] = parameter
            elif parameter.is_floating_point():
                self._parameters.append(parameter)
            else:
                raise ValueError(f"{name} is {parameter.dtype}; gradients must be real")
        if not self._parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        self._sizes = [parameter.numel() for parameter in self._parameters]
        # Fused optimizers assume that a gradient lies in memory as its parameter does.
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self._parameters]
        self.floats = sum(self._sizes)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def fingerprint(self) -> bytes:
        """A hash of a few weights of each parameter. A wrong update changes nearly all."""
        samples = [
            p.detach().as_strided([min(size, _SAMPLES)], [max(size // _SAMPLES, 1)]).double()
            if p.stride() == strides
            else p.detach().flatten()[:_SAMPLES].double()
            for p, size, strides in zip(self._parameters, self._sizes, self._strides, strict=True)
        ]
        values = array.array("d", torch.cat(samples).tolist())
        return hashlib.blake2b(values, digest_size=8).digest()

    def move_into(self, vector: torch.Tensor) -> list[int]:
        """Takes the gradients off the model. Returns which parameters had none."""
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise RuntimeError(
                    f"{name} was unfrozen after the Replica was made, so its gradient would not "
                    "be averaged; make the Replica while it requires a gradient"
                )
        absent = []
        for index, (parameter, slot) in enumerate(self._slots(vector)):
            if parameter.grad is None:
                slot.zero_()
                absent.append(index)
            else:
                slot.copy_(parameter.grad.detach().to_dense())
                parameter.grad = None
        return absent

    def install_mean(self, total: torch.Tensor, weight: float, absent: Collection[int]) -> bool:
        """Sets `.grad` to `total / weight`, dividing in place. False if that is not finite."""
        total.div_(weight)
        if not all(math.isfinite(bound) for bound in torch.aminmax(total)):
            return False
        for index, (parameter, slot) in enumerate(self._slots(total)):
            # An optimizer treats a zero gradient differently from none.
            parameter.grad = None if index in absent else slot.to(parameter.dtype)
        return True

    def _slots(self, vector: torch.Tensor) -> list[tuple[torch.nn.Parameter, torch.Tensor]]:
        pieces = vector.split_with_sizes(self._sizes)
        return [
            (parameter, piece.as_strided(parameter.shape, strides))
            for parameter, piece, strides in zip(
                self._parameters, pieces, self._strides, strict=True
            )
        ]
