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
from roost._doctor.machine import MachineReport, check_machine
from roost._doctor.probes import Outcome, Probe, Target, open_port, probe_all
from roost.actor import Actor, SupervisionError, endpoint
from roost.actor._runtime import process
from roost.actor._workers import Host, connect


def probe_agents(
    addresses: Sequence[str], token: _core.Token, timeout: float
) -> list[tuple[Probe, str]]:
    """Probes each agent, and tries the handshake where Roost answers. Also returns its version."""
    probes = probe_all([Target(address) for address in addresses], timeout)
    reaching = {
        address: connect([Host(address, address)], token, address, timeout)
        for address, probe in zip(addresses, probes, strict=True)
        if probe.outcome is Outcome.OPEN
    }
    deadline, results = time.monotonic() + 2 * timeout, []
    for address, probe in zip(addresses, probes, strict=True):
        version = ""
        try:
            if address in reaching:
                (version,) = reaching[address].get(max(0, deadline - time.monotonic()))
        except SupervisionError as error:
            is_refusal = error._outcome is _core.Outcome.UNAUTHORIZED
            probe = Probe(Outcome.BAD_TOKEN if is_refusal else Outcome.NO_ROUTE, str(error))
        except TimeoutError:
            probe = Probe(Outcome.MUTE)
        results.append((probe, version))
    return results


class Checker(Actor):
    @endpoint
    def check(self, interface: str | None) -> MachineReport:
        pose_as_own_host()
        return check_machine(interface)

    @endpoint
    def make_nccl_id(self) -> bytes | str:
        """Returns NCCL's id, or an error. `check` must come first, since it sets the interface."""
        try:
            return _core.make_nccl_id(0)
        except _core.RoostError as error:
            return str(error)

    @endpoint
    def try_nccl(self, invitation: bytes, rank: int, ranks: int, timeout: float) -> str:
        """Returns what went wrong, if anything."""
        try:
            _core.try_nccl(0, invitation, rank, ranks, timeout)
        except _core.RoostError as error:
            return str(error)
        return ""

    @endpoint
    def clock(self) -> float:
        return time.time()

    @endpoint
    def open_port(self, interface: str | None, peers: Sequence[str]) -> Target | None:
        """Listens where a trainer would. If that fails it returns None; other checks say why."""
        for peer in peers:
            try:
                if interface is not None:
                    return open_port(address_of_interface(interface))
                return open_port(split_address(own_address_towards(lighthouse_address(peer)))[0])
            except (OSError, ValueError):
                continue
        return None

    @endpoint
    def probe_peers(
        self, agents: Sequence[str], targets: Sequence[Target], timeout: float
    ) -> tuple[list[Probe], list[Probe]]:
        at_agents = probe_agents(agents, process().core.token, timeout)
        return [probe for probe, _ in at_agents], probe_all(targets, timeout)
