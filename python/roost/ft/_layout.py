"""Where parameters lie in one flat vector."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from roost.ft._tensors import as_real, dense_strides, local_part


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
        self.forms = [(part.shape, dense_strides(part)) for part in parts]

    def type_of(self, index: int) -> torch.dtype:
        return torch.float64 if self._is_double[index] else torch.float32

    def slot(self, vector: torch.Tensor, index: int) -> torch.Tensor:
        if self._is_double[index]:
            return self.flat_slot(vector, index).as_strided(*self.forms[index])
        return vector.as_strided(*self.forms[index], self.ranges[index][0])

    def slots(self, vector: torch.Tensor) -> list[torch.Tensor]:
        return [self.slot(vector, index) for index in range(len(self.parameters))]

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
