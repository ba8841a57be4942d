"""Moves parts of tensors between workers: small ones in messages, and the rest by buffers.

A sender does not wait, and copies nothing that lies well. It lends the tensor instead, and only a
command that would change it waits for the readers. Each expected parcel is sent, if need be with a
Failure in it, so that nobody waits in vain.
"""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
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
from roost.tensor._post import Post, Slot, any_comes, lost
from roost.tensor._specs import storage_of
from roost.tensor._team import Crew, Peer

SMALL_BYTES = 64 << 10
_MOST_LENT_BYTES = 256 << 20
_WATCH_AFTER_SECONDS = 0.005


class Parcel(NamedTuple):
    content: Any
    """Bytes, an Exposed or a Piece; a plain value; or else a Failure or an error."""
    receipt: Callable[[], object] = lambda: None


class _Loan(NamedTuple):
    number: int
    size: int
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
        loan = _Loan(key[0], 0, 0, [], [])
        if not isinstance(piece, Failure):
            loan = loan._replace(size=piece.tensor.nbytes, storage=storage_of(piece.tensor))
            if self.loans:
                self._make_room(key[0])
        shared: dict[Hashable, Any] = {}
        letters: dict[tuple[int, Crew], tuple[Any, list[int]]] = {}  # Equal ones go in one cast.
        for peer, part in parts:
            content: Any = piece
            if not isinstance(piece, Failure):
                try:
                    content = self._wrap(piece, part, peer, loan, shared)
                except Exception as error:
                    content = explain(error)
            if isinstance(content, Piece):
                loan.receipts.append(read := Promise[None](process()))
                self._post.put(slot, Parcel(content, functools.partial(read._resolve, type(None))))
            elif isinstance(content, Exposed):
                loan.receipts.append(peer.crew.ask([peer.rank], "lend", slot, content))
            elif peer == self.own:
                self._post.put(slot, Parcel(content))
            else:
                letters.setdefault((id(content), peer.crew), (content, []))[1].append(peer.rank)
        for (_, crew), (content, ranks) in letters.items():
            crew.tell(sorted(ranks), "deliver", slot, content)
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
            parcels = dict(self._arrivals(key, [peer for peer, _ in parts]))
            for parcel in parcels.values():
                receipts.callback(parcel.receipt)
            contents = _unspoiled([parcels[peer].content for peer, _ in parts])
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

    def announce(self, key: Slot, peers: Sequence[Peer], value: Any) -> None:
        """A small value, to peers of the same crew, which include this one."""
        self._post.put(slot := self._slot(key, self.own), Parcel(value))
        if others := [peer.rank for peer in peers if peer != self.own]:
            self.own.crew.tell(others, "deliver", slot, value)

    def hear(
        self, key: Slot, peers: Sequence[Peer], on_failure: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """What each has announced. Once all have, or are lost, it raises the first failure."""
        heard = {}
        for peer, (content, _) in self._arrivals(key, peers):
            heard[peer] = content
            if isinstance(content, Failure | Exception):
                on_failure()
        _unspoiled(list(heard.values()))
        return [heard[peer] for peer in peers]

    def await_readers(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        for loan in list(self.loans.values()):
            if loan.storage == storage:
                for receipt in loan.receipts:
                    block(receipt)

    def _make_room(self, number: int) -> None:
        """Only the readers of earlier commands may be waited for."""
        lent = 0
        for loan in reversed([each for each in list(self.loans.values()) if each.number < number]):
            if (lent := lent + loan.size) > _MOST_LENT_BYTES:
                for receipt in loan.receipts:
                    block(receipt)

    def _wrap(
        self, piece: Piece, part: Block, peer: Peer, loan: _Loan, shared: dict[Hashable, Any]
    ) -> bytes | Exposed | Piece:
        tensor = piece.tensor
        is_small = elements(part) * tensor.itemsize <= SMALL_BYTES
        if peer == self.own and not is_small:
            settle(tensor)
            return piece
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

    def _arrivals(self, key: Slot, peers: Sequence[Peer]) -> Iterator[tuple[Peer, Parcel]]:
        """As they come. A sender that is lost gives an error."""
        coming = {peer: self._post.take(self._slot(key, peer)) for peer in peers}
        watches: dict[Peer, Future[Any]] = {}
        renewed = set()
        patience = _WATCH_AFTER_SECONDS
        while coming:
            if not any_comes([*coming.values(), *watches.values()], patience):
                watches = {peer: self._watch(peer, key[0]) for peer in coming if peer != self.own}
                patience = math.inf
            for peer, future in list(coming.items()):
                if (outcome := future._poll()) is None:
                    if peer not in watches or (ended := watches[peer]._poll()) is None:
                        continue
                    if peer not in renewed:  # It may have been on a proc that is replaced by now.
                        renewed.add(peer)
                        watches[peer] = self._watch(peer, key[0], anew=True)
                        continue
                    self._post.abandon(self._slot(key, peer))
                    outcome = None, ended[1] or lost()
                del coming[peer]
                watches.pop(peer, None)
                yield peer, outcome[0] or Parcel(outcome[1])

    def _watch(self, peer: Peer, number: int, anew: bool = False) -> Future[Any]:
        """A call that is never answered, unless the peer has missed that command."""
        if anew or peer not in self._watches or self._watches[peer][0] > number:
            self._watches[peer] = number, peer.crew.ask([peer.rank], "watch", number)
        return self._watches[peer][1]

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


def _unspoiled(contents: list[Any]) -> list[Any]:
    for content in contents:
        if isinstance(content, Failure | Exception):
            raise Spoiled(content) if isinstance(content, Failure) else content
    return contents


def settle(tensor: torch.Tensor) -> None:
    """Before another stream uses it."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
