"""Moves parts of tensors between workers: small ones in messages, and the rest by buffers.

A sender does not wait, and does not copy a tensor that can be read where it lies. Only a command
that would change the tensor waits for its readers. Each expected payload is sent, if need be with a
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
from roost.actor._messaging.future import Promise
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
from roost.tensor._errors import Failure, InputFailed
from roost.tensor._groups import Peer, WorkerPool
from roost.tensor._specs import storage_of
from roost.tensor._workers.rendezvous import Rendezvous, Slot, lost_error, wait_for_any

SMALL_BYTES = 64 << 10
_MAX_PENDING_BYTES = 256 << 20
_WATCH_AFTER_SECONDS = 0.005


class Payload(NamedTuple):
    content: Any
    """Bytes, an Exposed or a Piece for a part of a tensor; a small value; or a Failure or error."""
    acknowledge: Callable[[], object] = lambda: None


class _PendingSend(NamedTuple):
    """A tensor that other workers may still be reading."""

    number: int
    size: int
    storage: int
    acks: list[Future[Any]]
    exposed: list[Exposed]

    def await_readers(self) -> None:
        for ack in self.acks:
            block(ack)


class Transport:
    """One worker's end of all exchanges. Any of its streams may call it."""

    def __init__(self, own: Peer, rendezvous: Rendezvous) -> None:
        self.own = own
        self._rendezvous = rendezvous
        self.pending_sends: dict[int, _PendingSend] = {}
        self._to_release: queue.SimpleQueue[_PendingSend | None] = queue.SimpleQueue()
        self._watches: dict[Peer, tuple[int, Future[Any]]] = {}
        threading.Thread(target=self._release_when_read, name="roost-sends", daemon=True).start()

    def close(self) -> None:
        self._to_release.put(None)

    def accept(self, slot: Slot, content: Any, port: Port[None] | None) -> None:
        payload = Payload(content) if port is None else Payload(content, lambda: port.send(None))
        if not self._rendezvous.put(slot, payload):
            payload.acknowledge()

    def send(
        self,
        key: Slot,
        piece: Piece | Failure,
        parts: Sequence[tuple[Peer, Block]],
        explain: Callable[[Exception], Failure],
    ) -> None:
        slot = self._slot(key, self.own)
        pending = _PendingSend(key[0], 0, 0, [], [])
        if not isinstance(piece, Failure):
            pending = pending._replace(size=piece.tensor.nbytes, storage=storage_of(piece.tensor))
            if self.pending_sends:
                self._make_room(key[0])
        shared: dict[Hashable, Any] = {}
        # Equal contents go in one cast.
        messages: dict[tuple[int, WorkerPool], tuple[Any, list[int]]] = {}
        for peer, part in parts:
            content: Any = piece
            if not isinstance(piece, Failure):
                try:
                    content = self._wrap(piece, part, peer, pending, shared)
                except Exception as error:
                    content = explain(error)
            if isinstance(content, Piece):
                pending.acks.append(read := Promise[None](process()))
                self._rendezvous.put(
                    slot, Payload(content, functools.partial(read._resolve, type(None)))
                )
            elif isinstance(content, Exposed):
                pending.acks.append(peer.pool.call([peer.rank], "deliver_buffer", slot, content))
            elif peer == self.own:
                self._rendezvous.put(slot, Payload(content))
            else:
                messages.setdefault((id(content), peer.pool), (content, []))[1].append(peer.rank)
        for (_, pool), (content, ranks) in messages.items():
            pool.cast(sorted(ranks), "deliver", slot, content)
        if pending.acks:
            self.pending_sends[id(pending)] = pending
            self._to_release.put(pending)

    def receive(
        self,
        key: Slot,
        parts: Sequence[tuple[Peer, Block]],
        make_targets: Callable[[], Sequence[Piece]],
    ) -> None:
        """Fills a target for each part. Whatever goes wrong, each sender is acknowledged."""
        with contextlib.ExitStack() as acks:
            payloads = dict(self._arrivals(key, [peer for peer, _ in parts]))
            for payload in payloads.values():
                acks.callback(payload.acknowledge)
            contents = _raise_first_failure([payloads[peer].content for peer, _ in parts])
            reads = []
            for content, (_, part), target in zip(contents, parts, make_targets(), strict=True):
                if isinstance(content, Exposed):
                    reads.append(Read(content, part, target))
                elif isinstance(content, Piece):
                    target.view(part).copy_(content.view(part))
                    synchronize(target.tensor)
                elif content:
                    values = torch.frombuffer(bytearray(content), dtype=target.tensor.dtype)
                    target.view(part).copy_(values.view(part[1]))
            read_all(reads)

    def broadcast(self, key: Slot, peers: Sequence[Peer], value: Any) -> None:
        """Sends a small value to peers of the same pool, which include this one."""
        self._rendezvous.put(slot := self._slot(key, self.own), Payload(value))
        if others := [peer.rank for peer in peers if peer != self.own]:
            self.own.pool.cast(others, "deliver", slot, value)

    def gather(
        self, key: Slot, peers: Sequence[Peer], on_failure: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """Gives what each peer has broadcast.

        Once all have done so or are lost, it raises the first failure.
        """
        received = {}
        for peer, (content, _) in self._arrivals(key, peers):
            received[peer] = content
            if isinstance(content, Failure | Exception):
                on_failure()
        _raise_first_failure(list(received.values()))
        return [received[peer] for peer in peers]

    def await_readers(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        for pending in list(self.pending_sends.values()):
            if pending.storage == storage:
                pending.await_readers()

    def _make_room(self, number: int) -> None:
        """Bounds the bytes that are pending. Only readers of earlier commands may be waited for."""
        earlier = [each for each in list(self.pending_sends.values()) if each.number < number]
        total = 0
        for pending in reversed(earlier):
            if (total := total + pending.size) > _MAX_PENDING_BYTES:
                pending.await_readers()

    def _wrap(
        self,
        piece: Piece,
        part: Block,
        peer: Peer,
        pending: _PendingSend,
        shared: dict[Hashable, Any],
    ) -> bytes | Exposed | Piece:
        tensor = piece.tensor
        is_small = elements(part) * tensor.itemsize <= SMALL_BYTES
        if peer == self.own and not is_small:
            synchronize(tensor)
            return piece
        is_dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        is_in_place = not is_small and is_dense and has_long_runs(part, piece.block, tensor.dtype)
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
                buffer = expose_memory(bytes_of(piece.tensor))
                pending.exposed.append(exposed := Exposed(*buffer, 0, piece.block, tensor.dtype))
                shared[name] = exposed
        return shared[name]  # type: ignore[no-any-return]

    def _arrivals(self, key: Slot, peers: Sequence[Peer]) -> Iterator[tuple[Peer, Payload]]:
        """Yields the payloads as they come. For a sender that is lost, the content is an error."""
        expected = {peer: self._rendezvous.take(self._slot(key, peer)) for peer in peers}
        watches: dict[Peer, Future[Any]] = {}
        renewed = set()
        timeout = _WATCH_AFTER_SECONDS
        while expected:
            if not wait_for_any([*expected.values(), *watches.values()], timeout):
                watches = {peer: self._watch(peer, key[0]) for peer in expected if peer != self.own}
                timeout = math.inf
            for peer, future in list(expected.items()):
                if (outcome := future._poll()) is None:
                    if peer not in watches or (ended := watches[peer]._poll()) is None:
                        continue
                    if peer not in renewed:  # It may have been on a proc that is replaced by now.
                        renewed.add(peer)
                        watches[peer] = self._watch(peer, key[0], anew=True)
                        continue
                    self._rendezvous.abandon(self._slot(key, peer))
                    outcome = None, ended[1] or lost_error()
                del expected[peer]
                watches.pop(peer, None)
                yield peer, outcome[0] or Payload(outcome[1])

    def _watch(self, peer: Peer, number: int, anew: bool = False) -> Future[Any]:
        """Gives a call that ends only if the peer has missed that command, or dies."""
        if anew or peer not in self._watches or self._watches[peer][0] > number:
            self._watches[peer] = number, peer.pool.call([peer.rank], "watch", number)
        return self._watches[peer][1]

    @staticmethod
    def _slot(key: Slot, sender: Peer) -> Slot:
        return key[0], (key[1], sender.pool.mailbox, sender.rank)

    def _release_when_read(self) -> None:
        """Runs on a thread of its own, and frees each pending send once it is acknowledged."""
        while (pending := self._to_release.get()) is not None:
            pending.await_readers()
            for exposed in pending.exposed:
                with contextlib.suppress(_core.RoostError, TimeoutError):
                    withdraw(exposed.host, exposed.buffer)
            del self.pending_sends[id(pending)]


def _raise_first_failure(contents: list[Any]) -> list[Any]:
    for content in contents:
        if isinstance(content, Failure | Exception):
            raise InputFailed(content) if isinstance(content, Failure) else content
    return contents


def synchronize(tensor: torch.Tensor) -> None:
    """Waits for this stream's work on the tensor, before another stream uses it."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
