"""The actor that knows where the versions of some weights are. No weights pass through it."""

from __future__ import annotations

import time
from typing import NamedTuple

from roost.actor import Actor, Port, endpoint
from roost.tensor._versions import Offer, Versions

LEASE_SECONDS = 10
Held = tuple[int, dict[int, Offer]]


class Wish(NamedTuple):
    exactly: int | None
    at_least: int
    wants_offers: bool


class Board(Actor):
    def __init__(self) -> None:
        self._versions = Versions()
        self._waiting: dict[int, tuple[Port[Held | None], Wish, float]] = {}

    @endpoint
    def offer(self, version: int, publisher: int, offer: Offer) -> set[int]:
        kept = self._versions.offer(version, publisher, offer, time.monotonic())
        self._serve()
        return kept

    @endpoint(explicit_response_port=True)
    def hold(self, port: Port[Held | None], ticket: int, wish: Wish, patience: float) -> None:
        """Answers None if the very version that is asked for is gone."""
        self._waiting[ticket] = port, wish, time.monotonic() + patience
        self._serve()

    @endpoint
    def release(self, ticket: int) -> str:
        """Also ends a wait. Returns what there is."""
        if ticket in self._waiting:
            self._waiting.pop(ticket)[0].send(None)
        self._versions.release(ticket)
        self._serve()
        return self._versions.describe()

    @endpoint
    def renew(self, ticket: int) -> None:
        self._versions.renew(ticket, time.monotonic() + LEASE_SECONDS)
        self._serve()  # Another's hold may have lapsed.

    @endpoint
    def forget(self, version: int, publisher: int) -> None:
        self._versions.forget(version, publisher)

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
