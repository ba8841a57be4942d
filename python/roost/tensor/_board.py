"""The actor that knows where the versions of some weights are. No weights pass through it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.actor import Actor, Future, Port, SupervisionError, endpoint
from roost.tensor._publisher import Address, free_copies
from roost.tensor._versions import Offer, Versions

LEASE_SECONDS = 10
Held = tuple[int, dict[int, Offer]]


class Wish(NamedTuple):
    exactly: int | None
    at_least: int
    wants_offers: bool


@dataclass
class _Known:
    """A publisher that lives, or still has copies."""

    address: Address
    end: Future[None]
    task: asyncio.Task[None] | None = None  # The loop alone does not keep it.
    has_ended: bool = False
    kept: set[int] = field(default_factory=set)


class Board(Actor):
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._versions = Versions()
        self._waiting: dict[int, tuple[Port[Held | None], Wish, float]] = {}

    @endpoint
    async def offer(self, version: int, publisher: Address, offer: Offer) -> set[int]:
        if publisher.id not in self._known:
            self._known[publisher.id] = known = _Known(
                publisher, publisher.lifeline.watch.call_one()
            )
            known.task = asyncio.create_task(self._await_end(known))
        for known in self._known.values():  # Its task may not have had its turn yet.
            self._look_at(known)
        kept = self._versions.offer(version, publisher.id, offer, time.monotonic())
        self._known[publisher.id].kept = kept
        self._serve()
        return kept

    @endpoint(explicit_response_port=True)
    async def hold(self, port: Port[Held | None], ticket: int, wish: Wish, patience: float) -> None:
        """Answers None if the very version that is asked for is gone."""
        self._waiting[ticket] = port, wish, time.monotonic() + patience
        self._serve()

    @endpoint
    async def release(self, ticket: int) -> str:
        """Also ends a wait. Returns what there is."""
        if ticket in self._waiting:
            self._waiting.pop(ticket)[0].send(None)
        self._versions.release(ticket)
        self._serve()
        return self._versions.describe()

    @endpoint
    async def renew(self, ticket: int) -> None:
        self._versions.renew(ticket, time.monotonic() + LEASE_SECONDS)
        self._serve()  # Another's hold may have lapsed.

    @endpoint
    async def forget(self, version: int, publisher: int) -> None:
        self._versions.forget(version, publisher)

    async def _await_end(self, known: _Known) -> None:
        with contextlib.suppress(SupervisionError):
            await known.end
        self._look_at(known)
        self._serve()

    def _look_at(self, known: _Known) -> None:
        if not known.has_ended and known.end._poll() is not None:
            known.has_ended = True
            self._versions.end(known.address.id)
            _free(known.address, set())  # Its spare memory.

    def _serve(self) -> None:
        versions, now = self._versions, time.monotonic()
        for ticket, (port, wish, deadline) in list(self._waiting.items()):
            version = versions.hold(ticket, wish.exactly, wish.at_least, now, now + LEASE_SECONDS)
            if version is not None:
                port.send((version, versions.offers(version) if wish.wants_offers else {}))
            elif now >= deadline or (wish.exactly is not None and versions.is_past(wish.exactly)):
                port.send(None)
            else:
                continue
            del self._waiting[ticket]
        # A living publisher drops its own copies, at its next offer.
        for known in [known for known in self._known.values() if known.has_ended]:
            kept = versions.kept_by(known.address.id)
            if known.kept - kept:
                _free(known.address, known.kept - kept)
            known.kept = kept
            if not kept:
                del self._known[known.address.id]


def _free(publisher: Address, versions: set[int]) -> None:
    """Nobody waits for the answer: its proc may be gone too."""
    publisher.proc._run(functools.partial(free_copies, publisher.key, publisher.id, versions))
