"""The actor that checks a host from the inside."""

from __future__ import annotations

import time
from collections.abc import Sequence

from roost import _core
from roost._common.addresses import (
    address_of_interface,
    lighthouse_address,
    own_address_towards,
    split_address,
)
from roost._common.nccl import pose_as_own_host
from roost._doctor.knocks import Door, Knock, Outcome, knock_at_all, open_door
from roost._doctor.machine import Checkup, check_machine
from roost.actor import Actor, SupervisionError, endpoint
from roost.actor._runtime import process
from roost.actor._workers import Host, reach


def greet_agents(
    addresses: Sequence[str], token: _core.Token, timeout: float
) -> list[tuple[Knock, str]]:
    """A knock and then, where Roost answers, the handshake. Gives the edition of each, too."""
    knocks = knock_at_all([Door(address) for address in addresses], timeout)
    reaching = {
        address: reach([Host(address, address)], token, address, timeout)
        for address, knock in zip(addresses, knocks, strict=True)
        if knock.outcome is Outcome.OPEN
    }
    deadline, results = time.monotonic() + 2 * timeout, []
    for address, knock in zip(addresses, knocks, strict=True):
        edition = ""
        try:
            if address in reaching:
                (edition,) = reaching[address].get(max(0, deadline - time.monotonic()))
        except SupervisionError as error:
            is_refusal = "token" in str(error)
            knock = Knock(Outcome.TURNED_AWAY if is_refusal else Outcome.NO_ROUTE, str(error))
        except TimeoutError:
            knock = Knock(Outcome.MUTE)
        results.append((knock, edition))
    return results


class Examiner(Actor):
    @endpoint
    def check(self, interface: str | None) -> Checkup:
        pose_as_own_host()
        return check_machine(interface)

    @endpoint
    def invite_to_nccl(self) -> bytes | str:
        """Or why it cannot. Like the next, it must come after `check`, which sets the interface."""
        try:
            return _core.invite_to_nccl(0)
        except _core.RoostError as error:
            return str(error)

    @endpoint
    def try_nccl(self, invitation: bytes, rank: int, ranks: int, timeout: float) -> str:
        """What went wrong, if anything."""
        try:
            _core.try_nccl(0, invitation, rank, ranks, timeout)
        except _core.RoostError as error:
            return str(error)
        return ""

    @endpoint
    def clock(self) -> float:
        return time.time()

    @endpoint
    def open_door(self, interface: str | None, peers: Sequence[str]) -> Door | None:
        """Where a trainer would listen. None if there is no such place: other checks say why."""
        for peer in peers:
            try:
                if interface is not None:
                    return open_door(address_of_interface(interface))
                return open_door(split_address(own_address_towards(lighthouse_address(peer)))[0])
            except (OSError, ValueError):
                continue
        return None

    @endpoint
    def visit(
        self, agents: Sequence[str], doors: Sequence[Door], timeout: float
    ) -> tuple[list[Knock], list[Knock]]:
        greeted = greet_agents(agents, process().core.token, timeout)
        return [knock for knock, _ in greeted], knock_at_all(doors, timeout)
