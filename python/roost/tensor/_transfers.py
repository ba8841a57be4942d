"""The commands in which workers exchange data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost import _core
from roost.tensor._blocks import Block, Piece, elements, whole
from roost.tensor._errors import Failure, Site, Spoiled
from roost.tensor._lane import Command, Lane
from roost.tensor._parcels import SMALL_BYTES
from roost.tensor._shard import Layout
from roost.tensor._specs import Facts
from roost.tensor._summing import sum_floats
from roost.tensor._team import Peer, Team

FOLDS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_SUMMED_IN_FP32 = (torch.float32, torch.bfloat16, torch.float16)
Parts = list[tuple[Peer, Block]]


class _Filling(Command):
    result: int
    is_in_place: bool

    def makes(self) -> Sequence[int]:
        return () if self.is_in_place else (self.result,)

    def changes(self) -> Sequence[int]:
        return (self.result,) if self.is_in_place else ()


@dataclass
class Reduce(_Filling):
    site: Site
    key: int
    team: Team
    labels: tuple[str, ...]
    reduction: str
    scatter: bool
    source: int
    facts: Facts
    """Of the source, were it dense."""
    result: int
    is_in_place: bool

    def describe(self) -> str:
        return f"reduce({self.labels}, {self.reduction!r})"

    def run(self, lane: Lane) -> None:
        peers = self.team.along(self.labels, lane.index_in(self.team))
        shape, count = self.facts.shape, elements(whole(self.facts.shape))
        is_small = count * self.facts.dtype.itemsize <= SMALL_BYTES
        is_sum = self.reduction in ("sum", "avg") and self.facts.dtype in _SUMMED_IN_FP32
        if is_sum and not (is_small or self.scatter or len(peers) == 1):
            self._sum(lane, peers)
            return
        own = lane.attempt(self, lambda: lane.get(self.source).reshape(-1))
        everything = [whole([count])] * len(peers)
        if self.reduction == "stack" and not self.scatter:
            result = self._collect(lane, own, peers, everything).view(len(peers), *shape)
        elif is_small and not self.scatter:
            result = self._fold(self._collect(lane, own, peers, everything)).view(shape)
        else:
            chunks = Layout((count,), (len(peers),), ((0, 0),)).blocks()
            if self.reduction == "stack":
                result = self._collect(lane, own, peers, chunks).view(shape)
            else:
                chunk = lane.attempt(
                    self, lambda: self._fold(self._collect(lane, own, peers, chunks))
                )
                if self.scatter:
                    result = _unspoiled(chunk).view(shape[1:])
                else:
                    result = self._join(lane, chunk, peers, chunks).view(shape)
        self._keep(lane, result)

    def _keep(self, lane: Lane, result: torch.Tensor) -> None:
        if not self.is_in_place:
            lane.values[self.result] = result
        elif (out := lane.get_to_change(self.result)).data_ptr() != result.data_ptr():
            out.copy_(result)

    def _sum(self, lane: Lane, peers: list[Peer]) -> None:
        def prepare() -> tuple[torch.Tensor, torch.Tensor]:
            source = lane.get(self.source)
            addend = source.float().contiguous().resolve_neg().view(-1)
            if addend.data_ptr() != source.data_ptr():
                return addend, addend
            if self.is_in_place and self.result == self.source:
                lane.get_to_change(self.result)
                return addend, addend
            return addend, torch.empty_like(addend)

        total = sum_floats(lane, self, self.key, peers, prepare)
        self._keep(lane, self._finish(total, len(peers)).view(self.facts.shape))

    def _collect(
        self, lane: Lane, own: Any, peers: list[Peer], wanted: list[Block]
    ) -> torch.Tensor:
        """Each rank gets the block that it wants from all, a row from each."""
        key, ours = (self.key, 0), wanted[peers.index(lane.courier.own)]
        piece = own if isinstance(own, Failure) else Piece(own, whole(own.shape))
        _send(lane, self, key, piece, list(zip(peers, wanted, strict=True)))
        rows = functools.cache(lambda: self._empty(lane, len(peers), elements(ours)))
        parts = [(peer, ours) for peer in peers]
        lane.courier.receive(key, parts, lambda: [Piece(row, ours) for row in rows()])
        return rows()

    def _join(self, lane: Lane, chunk: Any, peers: list[Peer], chunks: list[Block]) -> torch.Tensor:
        key, ours = (self.key, 1), chunks[peers.index(lane.courier.own)]
        piece = chunk if isinstance(chunk, Failure) else Piece(chunk, ours)
        _send(lane, self, key, piece, [(peer, ours) for peer in peers])
        block = whole([sum(map(elements, chunks))])
        target = functools.cache(lambda: Piece(self._empty(lane, *block[1]), block))
        parts = list(zip(peers, chunks, strict=True))
        lane.courier.receive(key, parts, lambda: [target()] * len(peers))
        return target().tensor

    def _fold(self, rows: torch.Tensor) -> torch.Tensor:
        """Along the tree of the all-reduce, so that the bits depend on the ranks alone."""
        totals = list(rows.float() if rows.dtype in _SUMMED_IN_FP32 else rows)
        while len(totals) > 1:
            for left, right in zip(totals[::2], totals[1::2], strict=False):
                FOLDS[self.reduction](left, right, out=left)
            totals = totals[::2]
        return self._finish(totals[0], len(rows), copy=True)

    def _finish(self, total: torch.Tensor, ranks: int, copy: bool = False) -> torch.Tensor:
        total = total.div_(ranks) if self.reduction == "avg" else total
        return total.to(self.facts.dtype, copy=copy)

    def _empty(self, lane: Lane, *shape: int) -> torch.Tensor:
        return lane.empty(Facts.dense(shape, self.facts.dtype, self.facts.device))


class Copying(NamedTuple):
    """Each rank of the target gets all that its counterpart has."""

    shape: tuple[int, ...]
    source: Team
    target: Team
    counterparts: tuple[int, ...]

    def outgoing(self, index: int) -> tuple[Block, Parts]:
        readers = [reader for reader, each in enumerate(self.counterparts) if each == index]
        return whole(self.shape), [(self.target.peer(n), whole(self.shape)) for n in readers]

    def incoming(self, index: int) -> tuple[Block, Parts]:
        return whole(self.shape), [(self.source.peer(self.counterparts[index]), whole(self.shape))]


class Resharding(NamedTuple):
    source: Team
    held: Layout
    target: Team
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
    same_procs = plan.source.crew == plan.target.crew
    indices = {rank: n for n, rank in enumerate(plan.source.ranks)} if same_procs else {}
    own = [indices.get(rank) for rank in plan.target.ranks]
    return _core.Sources(plan.held.blocks()), plan.wanted.blocks(), own


@dataclass
class Send(Command):
    site: Site
    key: int
    plan: Copying | Resharding
    source: int

    def describe(self) -> str:
        return _name_of(self.plan)

    def run(self, lane: Lane) -> None:
        block, parts = self.plan.outgoing(lane.index_in(self.plan.source))
        piece = lane.attempt(self, lambda: Piece(lane.get(self.source), block))
        _send(lane, self, (self.key, 0), piece, parts)


@dataclass
class Receive(_Filling):
    site: Site
    key: int
    plan: Copying | Resharding
    dtype: torch.dtype
    device: torch.device
    result: int
    is_in_place: bool

    def describe(self) -> str:
        return _name_of(self.plan)

    def run(self, lane: Lane) -> None:
        block, parts = self.plan.incoming(lane.index_in(self.plan.target))

        def make_targets() -> list[Piece]:
            if self.is_in_place:
                tensor = lane.get_to_change(self.result)
            else:
                facts = Facts.dense(block[1], self.dtype, self.device)
                tensor = lane.values[self.result] = lane.empty(facts)
            return [Piece(tensor, block)] * len(parts)

        lane.courier.receive((self.key, 0), parts, make_targets)


def _name_of(plan: Copying | Resharding) -> str:
    return "to_mesh" if isinstance(plan, Copying) else "reshard"


def _send(lane: Lane, command: Command, key: Any, piece: Piece | Failure, parts: Parts) -> None:
    lane.courier.send(key, piece, parts, functools.partial(lane.explain, command))


def _unspoiled(value: Any) -> Any:
    if isinstance(value, Failure):
        raise Spoiled(value)
    return value
