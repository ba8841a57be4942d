"""Averages many tensors with few all-reduces."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from roost.torchft.manager import Manager

DEFAULT_CAP_BYTES = 1 << 30


class Buckets:
    """Holds a tensor like each that it is given. Fill them, and then call `average`."""

    def __init__(self, like: Sequence[torch.Tensor], cap_bytes: int = DEFAULT_CAP_BYTES) -> None:
        runs: list[list[torch.Tensor]] = []
        room, kind = 0, None
        for tensor in like:
            if tensor.nbytes > room or kind != (tensor.dtype, tensor.device):
                runs.append([])
                room, kind = cap_bytes, (tensor.dtype, tensor.device)
            runs[-1].append(tensor)
            room -= tensor.nbytes
        self.tensors: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        for run in runs:
            sizes = [tensor.numel() for tensor in run]
            self._buffers.append(run[0].new_empty(sum(sizes)))
            pieces = torch.split(self._buffers[-1], sizes)
            self.tensors += [piece.view(t.shape) for piece, t in zip(pieces, run, strict=True)]

    def average(self, manager: Manager, quantized: bool = False) -> None:
        """Only begins it. The Manager's `should_commit` waits for the end."""
        for buffer in self._buffers:
            manager.allreduce(buffer, should_quantize=quantized)
