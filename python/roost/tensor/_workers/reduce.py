"""The command that reduces a tensor over dimensions of its mesh.

Large sums of floats go through the all-reduce that training uses. Small messages before and after
it tell of inputs that have failed, and of who is alive.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from roost import _core
from roost.actor._runtime import process
from roost.rdma._engines import listening_address
from roost.tensor._blocks import Block, Piece, elements, whole
from roost.tensor._errors import CallSite, Failure, InputFailed
from roost.tensor._groups import Peer, WorkerGroup
from roost.tensor._shard import Layout
from roost.tensor._specs import TensorMeta
from roost.tensor._workers.executor import Command, Executor
from roost.tensor._workers.transfers import Filling, send_parts
from roost.tensor._workers.transport import SMALL_BYTES, synchronize

_MAX_COMMUNICATORS = 8
REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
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


@dataclass
class Reduce(Filling):
    call_site: CallSite
    key: int
    group: WorkerGroup
    labels: tuple[str, ...]
    reduction: str
    scatter: bool
    source: int
    meta: TensorMeta
    """Describes the source as if it were dense."""
    result: int
    is_in_place: bool

    def describe(self) -> str:
        return f"reduce({self.labels}, {self.reduction!r})"

    def run(self, executor: Executor) -> None:
        peers = self.group.along(self.labels, executor.index_in(self.group))
        is_small = math.prod(self.meta.shape) * self.meta.dtype.itemsize <= SMALL_BYTES
        is_sum = self.reduction in ("sum", "avg") and self.meta.dtype in _SUMMED_IN_FP32
        if is_sum and not (is_small or self.scatter or len(peers) == 1):
            result = self._sum(executor, peers)
        else:
            result = self._exchange(executor, peers, is_small)
        if not self.is_in_place:
            executor.values[self.result] = result
        elif (out := executor.get_to_change(self.result)).data_ptr() != result.data_ptr():
            out.copy_(result)

    def _exchange(self, executor: Executor, peers: list[Peer], is_small: bool) -> torch.Tensor:
        """Each rank gets all tensors if they are small, and otherwise folds one chunk of them."""
        shape, count = self.meta.shape, math.prod(self.meta.shape)
        own = executor.attempt(self, lambda: executor.get(self.source).reshape(-1))
        is_stack = self.reduction == "stack"
        if not self.scatter and (is_stack or is_small):
            rows = self._collect(executor, own, peers, [whole([count])] * len(peers))
            return rows.view(len(peers), *shape) if is_stack else self._fold(rows).view(shape)
        chunks = Layout((count,), (len(peers),), ((0, 0),)).blocks()
        if self.scatter:
            rows = self._collect(executor, own, peers, chunks)
            return rows.view(shape) if is_stack else self._fold(rows).view(shape[1:])
        # The peers wait for this chunk, so a failure must go to them in its place.
        chunk = executor.attempt(
            self, lambda: self._fold(self._collect(executor, own, peers, chunks))
        )
        return self._join(executor, chunk, peers, chunks).view(shape)

    def _sum(self, executor: Executor, peers: list[Peer]) -> torch.Tensor:
        def prepare() -> tuple[torch.Tensor, torch.Tensor]:
            source = executor.get(self.source)
            addend = source.float().contiguous().resolve_neg().view(-1)
            if addend.data_ptr() != source.data_ptr():
                return addend, addend
            if self.is_in_place and self.result == self.source:
                executor.get_to_change(self.result)
                return addend, addend
            return addend, torch.empty_like(addend)

        total = _sum_floats(executor, self, self.key, peers, prepare)
        return self._finish(total, len(peers)).view(self.meta.shape)

    def _collect(
        self, executor: Executor, own: Any, peers: list[Peer], wanted: list[Block]
    ) -> torch.Tensor:
        """Gives this rank's wanted block of every peer's tensor, as one row for each peer."""
        key, ours = (self.key, 0), wanted[peers.index(executor.transport.own)]
        piece = own if isinstance(own, Failure) else Piece(own, whole(own.shape))
        send_parts(executor, self, key, piece, list(zip(peers, wanted, strict=True)))
        rows = functools.cache(lambda: self._empty(executor, len(peers), elements(ours)))
        parts = [(peer, ours) for peer in peers]
        executor.transport.receive(key, parts, lambda: [Piece(row, ours) for row in rows()])
        return rows()

    def _join(
        self, executor: Executor, chunk: Any, peers: list[Peer], chunks: list[Block]
    ) -> torch.Tensor:
        key, ours = (self.key, 1), chunks[peers.index(executor.transport.own)]
        piece = chunk if isinstance(chunk, Failure) else Piece(chunk, ours)
        send_parts(executor, self, key, piece, [(peer, ours) for peer in peers])
        block = whole([sum(map(elements, chunks))])
        target = functools.cache(lambda: Piece(self._empty(executor, *block[1]), block))
        parts = list(zip(peers, chunks, strict=True))
        executor.transport.receive(key, parts, lambda: [target()] * len(peers))
        return target().tensor

    def _fold(self, rows: torch.Tensor) -> torch.Tensor:
        """Folds along the tree of the all-reduce, so that the bits depend on the ranks alone."""
        totals = list(rows.float() if rows.dtype in _SUMMED_IN_FP32 else rows)
        while len(totals) > 1:
            for left, right in zip(totals[::2], totals[1::2], strict=False):
                REDUCTIONS[self.reduction](left, right, out=left)
            totals = totals[::2]
        return self._finish(totals[0], len(rows), copy=True)

    def _finish(self, total: torch.Tensor, ranks: int, copy: bool = False) -> torch.Tensor:
        total = total.div_(ranks) if self.reduction == "avg" else total
        return total.to(self.meta.dtype, copy=copy)

    def _empty(self, executor: Executor, *shape: int) -> torch.Tensor:
        return executor.empty(TensorMeta.dense(shape, self.meta.dtype, self.meta.device))


def _sum_floats(
    executor: Executor,
    command: Command,
    key: int,
    peers: Sequence[Peer],
    prepare: Callable[[], tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:
    """Runs the all-reduce.

    `prepare` gives the addend and the result, which are flat and in fp32, and may be one tensor.
    """
    prepared: list[Any] = []

    def get_ready() -> tuple[bytes, int]:
        prepared.extend((*prepare(), communicator := _communicator_for(executor, tuple(peers))))
        synchronize(prepared[0])
        return communicator.endpoint, communicator.epoch

    transport = executor.transport
    transport.broadcast((key, "ready"), peers, executor.attempt(command, get_ready))
    hellos = executor.attempt(command, lambda: transport.gather((key, "ready"), peers))
    if isinstance(hellos, Failure):  # A peer that died may have reached the others.
        transport.broadcast((key, "done"), peers, hellos)
        with contextlib.suppress(InputFailed, _core.RoostError):
            transport.gather((key, "done"), peers)
        raise InputFailed(hellos)
    addend, result, communicator = prepared
    epochs = {theirs for _, theirs in hellos}
    epoch = max(epochs) if len(epochs) == 1 and 0 not in epochs else key

    def add() -> None:
        if epoch == key:
            communicator.join(epoch, [endpoint for endpoint, _ in hellos])
        joined.set()
        communicator.sum(*(to_dlpack(each.view(torch.uint8)) for each in (addend, result)))

    def add_and_report() -> None:
        outcome = executor.attempt(command, add)
        joined.set()
        transport.broadcast((key, "done"), peers, outcome)

    def abort() -> None:
        joined.wait()
        communicator.abort(epoch)

    joined = threading.Event()
    threading.Thread(target=add_and_report, daemon=True).start()
    # Nobody goes on, and changes or frees what it has sent, before all have read that.
    transport.gather((key, "done"), peers, on_failure=abort)
    return result  # type: ignore[no-any-return]


def _communicator_for(executor: Executor, peers: tuple[Peer, ...]) -> _core.AllReduceGroup:
    communicators = executor.communicators
    if (communicator := communicators.pop(peers, None)) is None:
        if len(communicators) == _MAX_COMMUNICATORS:
            del communicators[next(iter(communicators))]
        # Communicators that run at the same time can deadlock, so only one stream has any.
        communicator = _core.AllReduceGroup(
            listening_address(), process().core.token, executor.is_main
        )
    communicators[peers] = communicator
    return communicator
