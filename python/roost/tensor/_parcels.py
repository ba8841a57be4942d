"""Moves parts of tensors between workers: small ones in messages, and the rest by buffers.

A sender does not wait, and copies nothing that lies well. It lends the tensor instead, and only a
command that would change it waits for the readers. Each expected parcel is sent, if need be with a
Failure in it, so that nobody waits in vain.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from roost import _core
from roost.actor import Future, Port
from roost.actor._future import Promise
from roost.actor._runtime import process
from roost.actor._waiting import block
from roost.tensor._blocks import (
    Block,
    Exposed,
    Piece,
    Read,
    bytes_of,
    elements,
    expose_memory,
    has_long_runs,
    read_all,
    withdraw,
)
from roost.tensor._errors import Failure, Spoiled
from roost.tensor._post import Post, Slot, comes_first, lost
from roost.tensor._specs import storage_of
from roost.tensor._team import Peer

SMALL_BYTES = 64 << 10
_WATCH_AFTER_SECONDS = 0.005


class Parcel(NamedTuple):
    content: bytes | Exposed | Piece | Failure
    receipt: Callable[[], object] = lambda: None


class _Loan(NamedTuple):
    storage: int
    receipts: list[Future[Any]]
    exposed: list[Exposed]


class Courier:
    """One worker's end. Any of its streams may call it."""

    def __init__(self, own: Peer, post: Post) -> None:
        self.own = own
        self._post = post
        self.loans: dict[int, _Loan] = {}
        self._to_settle: queue.SimpleQueue[_Loan | None] = queue.SimpleQueue()
        self._watches: dict[Peer, tuple[int, Future[Any]]] = {}
        threading.Thread(target=self._settle, name="roost-loans", daemon=True).start()

    def close(self) -> None:
        self._to_settle.put(None)

    def accept(self, slot: Slot, content: Any, port: Port[None] | None) -> None:
        parcel = Parcel(content) if port is None else Parcel(content, lambda: port.send(None))
        if not self._post.put(slot, parcel):
            parcel.receipt()

    def send(
        self,
        key: Slot,
        piece: Piece | Failure,
        parts: Sequence[tuple[Peer, Block]],
        explain: Callable[[Exception], Failure],
    ) -> None:
        slot = self._slot(key, self.own)
        loan = _Loan(0 if isinstance(piece, Failure) else storage_of(piece.tensor), [], [])
        shared: dict[Hashable, Any] = {}
        for peer, part in parts:
            content: Any = piece
            if not isinstance(piece, Failure):
                try:
                    content = self._wrap(piece, part, peer, loan, shared)
                except Exception as error:
                    content = explain(error)
            if peer == self.own:
                loan.receipts.append(read := Promise[None](process()))
                self._post.put(slot, Parcel(content, lambda read=read: read._resolve(type(None))))  # type: ignore[misc]
            elif isinstance(content, Exposed):
                loan.receipts.append(peer.crew.ask([peer.rank], "lend", slot, content))
            else:
                peer.crew.tell([peer.rank], "deliver", slot, content)
        if loan.receipts:
            self.loans[id(loan)] = loan
            self._to_settle.put(loan)

    def receive(
        self,
        key: Slot,
        parts: Sequence[tuple[Peer, Block]],
        make_targets: Callable[[], Sequence[Piece]],
    ) -> None:
        """Fills a target for each part. Whatever goes wrong, each sender is let go."""
        with contextlib.ExitStack() as receipts:
            contents: list[Any] = []
            for peer, _ in parts:
                try:
                    parcel = self._await(key, peer)
                except _core.RoostError as error:
                    contents.append(error)
                else:
                    contents.append(parcel.content)
                    receipts.callback(parcel.receipt)
            for content in contents:
                if isinstance(content, Failure | Exception):
                    raise Spoiled(content) if isinstance(content, Failure) else content
            reads = []
            for content, (_, part), target in zip(contents, parts, make_targets(), strict=True):
                if isinstance(content, Exposed):
                    reads.append(Read(content, part, target))
                elif isinstance(content, Piece):
                    target.view(part).copy_(content.view(part))
                    settle(target.tensor)
                elif content:
                    values = torch.frombuffer(bytearray(content), dtype=target.tensor.dtype)
                    target.view(part).copy_(values.view(part[1]))
            read_all(reads)

    def await_readers(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        for loan in list(self.loans.values()):
            if loan.storage == storage:
                for receipt in loan.receipts:
                    block(receipt)

    def _wrap(
        self, piece: Piece, part: Block, peer: Peer, loan: _Loan, shared: dict[Hashable, Any]
    ) -> bytes | Exposed | Piece:
        tensor = piece.tensor
        if peer == self.own:
            settle(tensor)
            return piece
        is_small = elements(part) * tensor.itemsize <= SMALL_BYTES
        lies_well = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        is_in_place = not is_small and lies_well and has_long_runs(part, piece.block, tensor.dtype)
        if (name := None if is_in_place else repr(part)) not in shared:
            if is_small:
                memory = bytearray(elements(part) * tensor.itemsize)
                if memory:
                    packed = torch.frombuffer(memory, dtype=tensor.dtype)
                    packed.view(part[1]).copy_(piece.view(part))
                shared[name] = bytes(memory)
            else:
                if not is_in_place:
                    piece = Piece(tensor.new_empty(part[1]).copy_(piece.view(part)), part)
                place = expose_memory(bytes_of(piece.tensor))
                loan.exposed.append(exposed := Exposed(*place, 0, piece.block, tensor.dtype))
                shared[name] = exposed
        return shared[name]  # type: ignore[no-any-return]

    def _await(self, key: Slot, peer: Peer) -> Parcel:
        coming: Future[Parcel] = self._post.take(slot := self._slot(key, peer))
        if peer == self.own or block(coming, _WATCH_AFTER_SECONDS) is not None:
            return coming.get()
        # A watch is a call that is never answered, unless the peer has missed that command. An
        # older one may be on a proc that has been replaced since.
        since, watch = self._watches.get(peer, (key[0] + 1, coming))
        if since > key[0] or not comes_first(coming, watch):
            watch = peer.crew.ask([peer.rank], "watch", key[0])
            self._watches[peer] = key[0], watch
            if not comes_first(coming, watch):
                self._post.abandon(slot)
                raise watch.exception() or lost()
        return coming.get()

    @staticmethod
    def _slot(key: Slot, sender: Peer) -> Slot:
        return key[0], (key[1], sender.crew.mailbox, sender.rank)

    def _settle(self) -> None:
        """Its own thread."""
        while (loan := self._to_settle.get()) is not None:
            for receipt in loan.receipts:
                block(receipt)
            for exposed in loan.exposed:
                with contextlib.suppress(_core.RoostError, TimeoutError):
                    withdraw(exposed.host, exposed.buffer)
            del self.loans[id(loan)]


def settle(tensor: torch.Tensor) -> None:
    """Before another stream uses it."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
