"""The actor that knows where the versions of some weights are. No weights pass through it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.actor import Actor, Future, Port, SupervisionError, endpoint
from roost.tensor._publishing.publisher import Address, free_copies
from roost.tensor._publishing.versions import Manifest, Versions

LEASE_SECONDS = 10
Held = tuple[int, dict[int, Manifest]]


class VersionQuery(NamedTuple):
    exactly: int | None
    at_least: int
    wants_manifests: bool


@dataclass
class _Watched:
    """A publisher that lives, or still has copies."""

    address: Address
    end: Future[None]
    task: asyncio.Task[None] | None = None  # The loop alone does not keep it.
    has_ended: bool = False
    kept: set[int] = field(default_factory=set)


class Registry(Actor):
    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self._versions = Versions()
        self._waiting: dict[int, tuple[Port[Held | None], VersionQuery, float]] = {}

    @endpoint
    async def publish(self, version: int, publisher: Address, manifest: Manifest) -> set[int]:
        if publisher.id not in self._watched:
            self._watched[publisher.id] = watched = _Watched(
                publisher, publisher.sentinel.watch.call_one()
            )
            watched.task = asyncio.create_task(self._await_end(watched))
        for watched in self._watched.values():  # Its task may not have had its turn yet.
            self._check_ended(watched)
        kept = self._versions.publish(version, publisher.id, manifest, time.monotonic())
        self._watched[publisher.id].kept = kept
        self._serve()
        return kept

    @endpoint(explicit_response_port=True)
    async def hold(
        self, port: Port[Held | None], lease: int, query: VersionQuery, timeout: float
    ) -> None:
        """Keeps a version for the lease. Replies None if the one that is asked for is gone."""
        self._waiting[lease] = port, query, time.monotonic() + timeout
        self._serve()

    @endpoint
    async def release(self, lease: int) -> str:
        """Ends a lease or the wait for one, and describes the versions that there are."""
        if lease in self._waiting:
            self._waiting.pop(lease)[0].send(None)
        self._versions.release(lease)
        self._serve()
        return self._versions.describe()

    @endpoint
    async def renew(self, lease: int) -> None:
        self._versions.renew(lease, time.monotonic() + LEASE_SECONDS)
        self._serve()  # Another's hold may have lapsed.

    @endpoint
    async def forget(self, version: int, publisher: int) -> None:
        self._versions.forget(version, publisher)

    async def _await_end(self, watched: _Watched) -> None:
        with contextlib.suppress(SupervisionError):
            await watched.end
        self._check_ended(watched)
        self._serve()

    def _check_ended(self, watched: _Watched) -> None:
        if not watched.has_ended and watched.end._poll() is not None:
            watched.has_ended = True
            self._versions.end(watched.address.id)
            _free(watched.address, set())  # This frees only its spare memory.

    def _serve(self) -> None:
        versions, now = self._versions, time.monotonic()
        for lease, (port, query, deadline) in list(self._waiting.items()):
            version = versions.hold(lease, query.exactly, query.at_least, now, now + LEASE_SECONDS)
            if version is not None:
                port.send((version, versions.manifests(version) if query.wants_manifests else {}))
            elif now >= deadline or (query.exactly is not None and versions.is_past(query.exactly)):
                port.send(None)
            else:
                continue
            del self._waiting[lease]
        # A living publisher drops its own copies, when it next publishes.
        for watched in [watched for watched in self._watched.values() if watched.has_ended]:
            kept = versions.kept_by(watched.address.id)
            if watched.kept - kept:
                _free(watched.address, watched.kept - kept)
            watched.kept = kept
            if not kept:
                del self._watched[watched.address.id]


def _free(publisher: Address, versions: set[int]) -> None:
    """Frees copies of a publisher that has ended. It does not wait: the proc may be gone too."""
    publisher.proc._run(functools.partial(free_copies, publisher.key, publisher.id, versions))
