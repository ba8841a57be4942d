"""Says what a failed probe means, and what to do about it."""

from __future__ import annotations

from roost import _core
from roost._common.addresses import HOST_PORT, split_address
from roost._doctor.findings import Finding, failure
from roost._doctor.probes import Outcome, Probe

SAME_VERSIONS = "install the same versions of Roost and Python on every machine"


def label(address: str) -> str:
    """Returns the address as it is written in --hosts."""
    return address.removeprefix("tcp://").removesuffix(f":{HOST_PORT}")


def from_here(address: str, probe: Probe) -> Finding:
    """Explains the controller's failed probe of a host's agent."""
    place = address if address.startswith("ipc://") else f"port {split_address(address)[1]}"
    text, remedy = {
        Outcome.NO_NAME: (
            "its name is not found",
            "check the spelling, add the name to DNS or /etc/hosts, or give an address",
        ),
        Outcome.NO_ROUTE: (
            f"it cannot be reached: {probe.detail}",
            "check that the machine is up, and that this one has a route to its network",
        ),
        Outcome.REFUSED: (
            f"the connection to {place} is refused",
            "start `roost host` there; if it runs, compare its --bind and --interface",
        ),
        Outcome.SILENT: (
            f"no answer at {place}",
            f"check that the machine is up, and open {place} in its firewall or security group",
        ),
        Outcome.MUTE: (
            f"something at {place} takes the connection, and says nothing",
            "restart `roost host` there if it hangs; if another program has the port, use another",
        ),
        Outcome.NOT_ROOST: (
            f"what answers at {place} is not Roost",
            "give the port that `roost host` has printed, or start it with another --bind",
        ),
        Outcome.OTHER_PROTOCOL: (
            f"it speaks protocol {probe.detail}, and this machine {_core.PROTOCOL}",
            SAME_VERSIONS,
        ),
        Outcome.BAD_TOKEN: (
            "it does not accept this token at this address",
            "copy one token file to every machine; behind a forwarded port, "
            "start `roost host` with --advertise",
        ),
    }[probe.outcome]
    return failure("agent", text, remedy)


def between_agents(sources: str, address: str, outcome: Outcome) -> Finding:
    """Explains hosts' failed probes of an agent that the controller does reach."""
    target = label(address)
    if outcome is Outcome.NO_NAME:
        text = f"the name of {target} is not found on {sources}"
        remedy = "add it to DNS or to /etc/hosts there, or give addresses in --hosts"
    elif outcome in (Outcome.SILENT, Outcome.NO_ROUTE):
        text = f"no answer from {target} reaches {sources}"
        remedy = "hosts must reach each other: check the routes and firewalls between these"
    else:
        text = f"from {sources}, {target} leads elsewhere or is rejected ({outcome.value})"
        remedy = "use a name or address that means the same machine everywhere, unlike localhost"
    return failure("agent port", text, remedy)


def between_procs(sources: str, address: str, target: str, outcome: Outcome) -> Finding:
    """Explains hosts' failed probes of a random port of a host whose agent they do reach."""
    text = f"{label(address)} is not reached at {label(target)} from {sources} ({outcome.value})"
    remedy = (
        "gradients and healing use random ports: open all TCP ports between the hosts, "
        "or choose another network with --interface"
    )
    return failure("random port", text, remedy)
