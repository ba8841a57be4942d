"""Blocks of tensors, and how one is read from a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from roost import _core
from roost.actor._runtime import process
from roost.rdma._engines import by_engine, engine_for_host, expose
from roost.rdma._memory import Memory, memory_of

Block = tuple[Sequence[int], Sequence[int]]
"""The start and the size of a box within a whole tensor."""

# Each run of neighbouring bytes is a transfer of its own. Shorter ones are packed first.
_SHORTEST_RUN = 16 << 10
_STAGE_BYTES = 16 << 20
_MIN_TIMEOUT_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 5e6


def whole(shape: Sequence[int]) -> Block:
    return [0] * len(shape), list(shape)


def elements(block: Block) -> int:
    return math.prod(block[1])


def has_long_runs(part: Block, within: Block, dtype: torch.dtype) -> bool:
    length = _core.run_length(part, within)
    return length == elements(part) or length * dtype.itemsize >= _SHORTEST_RUN


class Piece(NamedTuple):
    """A local tensor that is one block of a whole tensor."""

    tensor: torch.Tensor
    block: Block
    """Where it lies within the whole."""

    def view(self, part: Block) -> torch.Tensor:
        ranges = zip(*part, self.block[0], strict=True)
        return self.tensor[tuple(slice(at - base, at - base + n) for at, n, base in ranges)]


class Exposed(NamedTuple):
    """A block that other procs can read from a buffer."""

    host: str
    buffer: _core.BufferHandle
    offset: int
    block: Block
    dtype: torch.dtype


def bytes_of(tensor: torch.Tensor) -> Memory:
    return memory_of(tensor.view(-1))


def expose_memory(memory: Memory) -> tuple[str, _core.BufferHandle]:
    memory.synchronize()
    return process().core.host, expose(memory, warns=False)


def withdraw(host: str, buffer: _core.BufferHandle) -> None:
    engine_for_host(host).drop(buffer, _MIN_TIMEOUT_SECONDS)


class Read(NamedTuple):
    source: Exposed
    part: Block
    target: Piece

    @property
    def is_direct(self) -> bool:
        source, part, (tensor, block) = self
        return (
            tensor.dtype == source.dtype
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg())
            and has_long_runs(part, source.block, source.dtype)
            and has_long_runs(part, block, source.dtype)
        )


def read_all(reads: Sequence[Read]) -> None:
    _read_directly([read for read in reads if read.is_direct])
    for source, part, target in (read for read in reads if not read.is_direct):
        for slab, covering in _slabs(part, source):
            stage = Piece(target.tensor.new_empty(covering[1], dtype=source.dtype), covering)
            _read_directly([Read(source, covering, stage)])
            target.view(slab).copy_(stage.view(slab))


def _slabs(part: Block, source: Exposed) -> Iterator[tuple[Block, Block]]:
    """Cuts the part into slabs, each with a block around it that the source has in long runs."""
    if not part[1]:
        yield part, part
        return
    covering = part if has_long_runs(part, source.block, source.dtype) else source.block
    rows = max(1, _STAGE_BYTES // (math.prod(covering[1][1:]) * source.dtype.itemsize))
    end = part[0][0] + part[1][0]
    for first in range(part[0][0], end, rows):
        count = min(rows, end - first)
        slab, around = (([first, *at[1:]], [count, *size[1:]]) for at, size in (part, covering))
        yield slab, around


def _read_directly(reads: Iterable[Read]) -> None:
    transfers, size = [], 0
    for source, part, (tensor, block) in reads:
        local, item = bytes_of(tensor), source.dtype.itemsize
        span = local.span(local.size)
        fields = source.buffer, source.offset, source.block, part, span, block, item
        transfers.append((source.host, local, fields))
        size += elements(part) * item
    for engine, batch in by_engine(transfers).items():
        engine.read_blocks(batch, _MIN_TIMEOUT_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)
