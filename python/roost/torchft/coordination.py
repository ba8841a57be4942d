"""A lighthouse inside a program, and quorums for programs that have no Manager."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from roost._common.addresses import split_address
from roost._run.standalone import StandaloneLighthouse
from roost.ft._session import StateCallbacks
from roost.torchft._member import Member, join_at
from roost.torchft._store import Ranks

__all__ = ["LighthouseClient", "LighthouseServer", "Quorum", "QuorumMember"]

# A job that started with too few could not train anyway, and might miss the furthest checkpoint.
_START_TIMEOUT_SECONDS = timedelta(days=365).total_seconds()


class LighthouseServer:
    """Serves one job.

    `hang_timeout_ms` is Roost's own. `join_timeout_ms` and `quorum_tick_ms` have no effect.
    """

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
        *,
        hang_timeout_ms: int = 300_000,
    ) -> None:
        if min_replicas < 1:
            raise ValueError(f"min_replicas must be at least 1, not {min_replicas}")
        server = StandaloneLighthouse(
            bind,
            None,
            replicas=min_replicas,
            min_replicas=min_replicas,
            start_timeout=_START_TIMEOUT_SECONDS,
            silence_timeout=(heartbeat_timeout_ms or 5000) / 1000,
            hang_timeout=hang_timeout_ms / 1000,
        )
        self._address = "http" + server.address.removeprefix("tcp")  # As programs expect it.
        self._server: StandaloneLighthouse | None = server

    def address(self) -> str:
        """Returns what a Manager takes as `lighthouse_addr`."""
        return self._address

    def shutdown(self) -> None:
        """Stops serving."""
        server, self._server = self._server, None
        if server is not None:
            server.close()


@dataclass(frozen=True)
class QuorumMember:
    """What one member gave to `LighthouseClient.quorum`."""

    replica_id: str
    address: str
    store_address: str
    step: int
    world_size: int
    shrink_only: bool
    data: dict[str, Any] | None


@dataclass(frozen=True)
class Quorum:
    """The answer that all members get from `LighthouseClient.quorum`."""

    quorum_id: int
    """Rises when the members change."""
    participants: list[QuorumMember]
    """In the order of their ids."""


class LighthouseClient:
    """Forms quorums without a Manager. Its members cannot share a lighthouse with Managers."""

    def __init__(self, addr: str, connect_timeout: timedelta) -> None:
        split_address(addr)
        self._address = addr
        self._timeout = connect_timeout
        self._members: dict[str, Member] = {}

    def quorum(
        self,
        replica_id: str,
        timeout: timedelta,
        address: str = "",
        store_address: str = "",
        step: int = 0,
        world_size: int = 0,
        shrink_only: bool = False,
        data: dict[str, Any] | None = None,
    ) -> Quorum:
        """Waits until every member has called this, and gives all the same answer."""
        own = QuorumMember(replica_id, address, store_address, step, world_size, shrink_only, data)
        note = json.dumps(asdict(own))
        member = self._member(replica_id)
        while True:
            member.enter(timeout)
            epoch, voters = member.participant.voters()
            notes = member.agree((epoch, note))
            if [each for each, _ in notes] == [epoch] * len(voters):
                members = [QuorumMember(**json.loads(text)) for _, text in notes]
                return Quorum(epoch, sorted(members, key=lambda each: each.replica_id))

    def heartbeat(self, replica_id: str, timeout: timedelta = timedelta(seconds=5)) -> None:
        """Not needed: from its first `quorum` on, a native thread beats for each member."""

    def _member(self, name: str) -> Member:
        if name not in self._members:
            ranks = Ranks(timeout=self._timeout)
            self._members[name] = Member(
                join_at(self._address, ranks),
                StateCallbacks(),
                ranks,
                {"the interface": "torchft.LighthouseClient"},
                name=name,
                timeout=self._timeout,
            )
        return self._members[name]
