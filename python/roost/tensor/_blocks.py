"""Parts of tensors: who holds which, and how one is read from a buffer."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from roost import _core
from roost.actor._runtime import process
from roost.rdma._memory import Memory, memory_of
from roost.rdma._station import expose, station_towards

Block = tuple[Sequence[int], Sequence[int]]
"""The start and the size of a box within a whole tensor."""

# Each run of neighbouring bytes is a transfer of its own. Shorter ones are packed first.
_SHORTEST_RUN = 16 << 10
_STAGE_BYTES = 16 << 20
_LEAST_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 5e6


def whole(shape: Sequence[int]) -> Block:
    return [0] * len(shape), list(shape)


def elements(block: Block) -> int:
    return math.prod(block[1])


def has_long_runs(part: Block, within: Block, dtype: torch.dtype) -> bool:
    length = _core.run_length(part, within)
    return length == elements(part) or length * dtype.itemsize >= _SHORTEST_RUN


class Piece(NamedTuple):
    tensor: torch.Tensor
    block: Block
    """What the tensor is of the whole."""

    def view(self, part: Block) -> torch.Tensor:
        ranges = zip(*part, self.block[0], strict=True)
        return self.tensor[tuple(slice(at - base, at - base + n) for at, n, base in ranges)]


class Exposed(NamedTuple):
    """A block in a buffer."""

    host: str
    buffer: _core.BufferHandle
    offset: int
    block: Block
    dtype: torch.dtype


def bytes_of(tensor: torch.Tensor) -> Memory:
    return memory_of(tensor.view(-1))


def expose_memory(memory: Memory) -> tuple[str, _core.BufferHandle]:
    memory.settle()
    return process().core.host, expose(memory, warns=False)


def withdraw(host: str, buffer: _core.BufferHandle) -> None:
    station_towards(host).drop(buffer, _LEAST_SECONDS)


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
    """Cuts of the part, each with a block around it that the source has in long runs."""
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
    routes = collections.defaultdict(list)
    memories, size = {}, 0
    for source, part, (tensor, block) in reads:
        local = bytes_of(tensor)
        memories[local.gpu] = local
        span, item = (local.gpu, local.address, local.size), source.dtype.itemsize
        routes[source.host, local.gpu].append(
            (source.buffer, source.offset, source.block, part, span, block, item)
        )
        size += elements(part) * item
    for memory in memories.values():
        memory.settle()
    by_station: dict[_core.Station, list[object]] = collections.defaultdict(list)
    for route, listed in routes.items():
        by_station[station_towards(*route)] += listed
    for station, all_listed in by_station.items():
        station.read_blocks(all_listed, _LEAST_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)  # type: ignore[arg-type]
