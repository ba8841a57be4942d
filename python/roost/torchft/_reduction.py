"""One all-reduce of a tensor of any type, between the groups of a quorum."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from roost import _core
from roost.ft._devices import CPU, for_core, is_usable, stream_of
from roost.ft._tensors import as_bytes, local_part
from roost.torchft._quorum import Quorum

_FOLDS: dict[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_GATHER_BYTES = 1 << 20  # Each group holds this much from every other at a time.


class Reduction:
    """Made on the caller's thread, which gets any complaint about the arguments."""

    def __init__(self, tensor: torch.Tensor, op: Any, quantized: bool) -> None:
        op = getattr(op, "op", op)  # An options object holds the wrapped form.
        if op not in _FOLDS:
            raise ValueError(f"an all-reduce between groups cannot do {op}")
        if tensor.layout != torch.strided:
            raise ValueError("an all-reduce between groups takes only dense tensors")
        target = local_part(tensor)
        self._averages = op == ReduceOp.AVG
        if self._averages and not (target.is_floating_point() or target.is_complex()):
            raise ValueError(f"cannot average a tensor of {target.dtype}; use ReduceOp.SUM")
        self._fold = _FOLDS[op]
        self._quantized = quantized
        self._is_native = (
            self._fold is torch.add and target.is_floating_point() and target.itemsize <= 4
        )
        self._target = target
        self._home = target.device if self._is_native and is_usable(target.device) else CPU
        self._stream = torch.cuda.current_stream(target.device) if target.is_cuda else None

    @property
    def may_use_nccl(self) -> bool:
        return self._home != CPU and not self._quantized and os.environ.get("ROOST_NCCL") != "0"

    def run(
        self, participant: _core.Participant, quorum: Quorum, replica: int, scratch: torch.Tensor
    ) -> None:
        """On any thread. Its work on a GPU is over when it returns.

        `scratch` is host memory of fp32 that is resized as needed. Fresh pages for each conversion
        would cost more than the sum.
        """
        if self._stream is None:
            self._run(participant, quorum, replica, scratch)
            return
        with torch.cuda.device(self._target.device), torch.cuda.stream(self._stream):
            self._run(participant, quorum, replica, scratch)
        self._stream.synchronize()

    def _run(
        self, participant: _core.Participant, quorum: Quorum, replica: int, scratch: torch.Tensor
    ) -> None:
        if self._target.numel() == 0:
            return
        with torch.inference_mode(self._target.is_inference()):
            vector = self._as_vector(scratch)
            if not self._is_native:
                for piece in torch.split(vector.view(-1), _GATHER_BYTES // vector.itemsize):
                    self._gather_and_fold(piece, participant, quorum)
            else:
                if replica not in quorum.counted:
                    vector.zero_()
                raw, stream = for_core(as_bytes(vector)), stream_of(vector.device)
                participant.all_reduce(quorum.epoch, raw, self._quantized, stream)
            if self._averages and len(quorum.counted) > 1:
                vector.div_(len(quorum.counted))
            if vector is not self._target:
                self._target.copy_(vector)

    def _as_vector(self, scratch: torch.Tensor) -> torch.Tensor:
        target, dtype = self._target, torch.float32 if self._is_native else self._target.dtype
        if self._home == CPU and target.dtype != dtype:
            return scratch.resize_(target.shape).copy_(target)
        return target.to(self._home, dtype).contiguous()

    def _gather_and_fold(
        self, piece: torch.Tensor, participant: _core.Participant, quorum: Quorum
    ) -> None:
        own = ctypes.string_at(piece.data_ptr(), piece.nbytes)
        gathered = participant.all_gather(quorum.epoch, own)
        if any(len(each) != len(own) for each in gathered):
            raise _core.RoostError("the groups gave tensors of different sizes to an all-reduce")
        values = [
            torch.frombuffer(bytearray(each), dtype=piece.dtype)
            for replica, each in zip(quorum.members, gathered, strict=True)
            if replica in quorum.counted
        ]
        piece.copy_(functools.reduce(self._fold, values) if values else torch.zeros(()))
