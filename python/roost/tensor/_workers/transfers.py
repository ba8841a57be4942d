"""The commands that copy or reshard a tensor from one group of workers to another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost import _core
from roost.tensor._blocks import Block, Piece, whole
from roost.tensor._errors import CallSite, Failure
from roost.tensor._groups import Peer, WorkerGroup
from roost.tensor._shard import Layout
from roost.tensor._specs import TensorMeta
from roost.tensor._workers.executor import Command, Executor

Parts = list[tuple[Peer, Block]]


class Filling(Command):
    """A command that makes its result, or fills an existing tensor in place."""

    result: int
    is_in_place: bool

    def makes(self) -> Sequence[int]:
        return () if self.is_in_place else (self.result,)

    def changes(self) -> Sequence[int]:
        return (self.result,) if self.is_in_place else ()


class Copying(NamedTuple):
    """Each rank of the target gets all that its counterpart has."""

    shape: tuple[int, ...]
    source: WorkerGroup
    target: WorkerGroup
    counterparts: tuple[int, ...]

    def outgoing(self, index: int) -> tuple[Block, Parts]:
        readers = [reader for reader, each in enumerate(self.counterparts) if each == index]
        return whole(self.shape), [(self.target.peer(n), whole(self.shape)) for n in readers]

    def incoming(self, index: int) -> tuple[Block, Parts]:
        return whole(self.shape), [(self.source.peer(self.counterparts[index]), whole(self.shape))]


class Resharding(NamedTuple):
    """Each rank of the target gets its block from the ranks of the source that hold it."""

    source: WorkerGroup
    held: Layout
    target: WorkerGroup
    wanted: Layout

    def outgoing(self, index: int) -> tuple[Block, Parts]:
        sources, wanted, own = _planned(self)
        readers = sources.readers_of(index, wanted, own)
        return self.held.block_of(index), [(self.target.peer(n), part) for n, part in readers]

    def incoming(self, index: int) -> tuple[Block, Parts]:
        sources, wanted, own = _planned(self)
        reads = sources.reads(wanted[index], index, own[index])
        return wanted[index], [(self.source.peer(n), part) for n, part in reads]


@functools.lru_cache(256)
def _planned(plan: Resharding) -> tuple[_core.Sources, list[Block], list[int | None]]:
    same_procs = plan.source.pool == plan.target.pool
    indices = {rank: n for n, rank in enumerate(plan.source.ranks)} if same_procs else {}
    own = [indices.get(rank) for rank in plan.target.ranks]
    return _core.Sources(plan.held.blocks()), plan.wanted.blocks(), own


@dataclass
class Send(Command):
    call_site: CallSite
    key: int
    plan: Copying | Resharding
    source: int

    def describe(self) -> str:
        return _name_of(self.plan)

    def run(self, executor: Executor) -> None:
        block, parts = self.plan.outgoing(executor.index_in(self.plan.source))
        piece = executor.attempt(self, lambda: Piece(executor.get(self.source), block))
        send_parts(executor, self, (self.key, 0), piece, parts)


@dataclass
class Receive(Filling):
    call_site: CallSite
    key: int
    plan: Copying | Resharding
    dtype: torch.dtype
    device: torch.device
    result: int
    is_in_place: bool

    def describe(self) -> str:
        return _name_of(self.plan)

    def run(self, executor: Executor) -> None:
        block, parts = self.plan.incoming(executor.index_in(self.plan.target))

        def make_targets() -> list[Piece]:
            if self.is_in_place:
                tensor = executor.get_to_change(self.result)
            else:
                meta = TensorMeta.dense(block[1], self.dtype, self.device)
                tensor = executor.values[self.result] = executor.empty(meta)
            return [Piece(tensor, block)] * len(parts)

        executor.transport.receive((self.key, 0), parts, make_targets)


def _name_of(plan: Copying | Resharding) -> str:
    return "to_mesh" if isinstance(plan, Copying) else "reshard"


def send_parts(
    executor: Executor, command: Command, key: Any, piece: Piece | Failure, parts: Parts
) -> None:
    executor.transport.send(key, piece, parts, functools.partial(executor.explain, command))
