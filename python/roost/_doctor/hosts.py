"""Checks hosts through a proc on each, and compares them."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from roost import _core
from roost._doctor import remedies
from roost._doctor.actor import Checker, probe_agents
from roost._doctor.findings import Finding, Report, abbreviated, failure, ok, warning
from roost._doctor.gpus import INTERFACE_REMEDY
from roost._doctor.machine import MachineReport
from roost._doctor.probes import PARALLEL_PROBES, Outcome, Target
from roost._doctor.remedies import label
from roost.actor import ActorError, Future, HostMesh, SupervisionError, this_host
from roost.actor._workers import VERSIONS, Host, connect, mesh_of

_START_SECONDS = 60  # Python can be that slow from a shared file system.
_CLOCK_SAMPLES = 3
_CLOCK_SECONDS = 1.0
_LARGEST_TABLE = 12
_NCCL_TIMEOUTS = 6  # It takes seconds to start.


@dataclass
class CheckedHost:
    """It has no checker if none has started, or once that has failed."""

    address: str
    checker: Any = None
    findings: list[Finding] = field(default_factory=list)

    def start(self, mesh: HostMesh) -> None:
        self.checker = mesh.spawn_procs(name="doctor").spawn("checker", Checker)

    def answer(self, call: Future[Any], deadline: float) -> Any:
        """Returns the call's result. If there is none, it records why, and returns None."""
        try:
            return call.get(max(0, deadline - time.monotonic()))
        except (SupervisionError, ActorError) as error:
            text = f"a proc has failed: {str(error).strip().splitlines()[-1]}"
            remedy = "see what Python prints there, and check its installation and its limits"
        except TimeoutError:
            text = "a proc does not answer"
            remedy = "check the machine's load and its file system, or raise --timeout"
        self.checker = None
        self.findings.append(failure("proc", text, remedy))
        return None


def _ask_all(
    hosts: Sequence[CheckedHost], endpoint: str, arguments: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """Returns the answers that came, by address. `arguments` has those for each address."""
    deadline = time.monotonic() + seconds
    calls = [
        (each, getattr(each.checker, endpoint).call_one(*arguments[each.address]))
        for each in hosts
        if each.checker is not None
    ]
    answers = {each.address: each.answer(call, deadline) for each, call in calls}
    return {address: answer for address, answer in answers.items() if answer is not None}


def check_own_proc(timeout: float) -> Finding:
    here, began = CheckedHost(""), time.monotonic()
    try:
        here.start(this_host())
    except (_core.RoostError, OSError) as error:
        return failure("proc", f"no host agent starts: {error}", "install Roost again")
    if not _ask_all([here], "clock", {"": ()}, _START_SECONDS + timeout):
        return here.findings[0]
    return ok("proc", f"one has started and answered in {time.monotonic() - began:.2f} s")


def check_hosts(
    report: Report, addresses: list[str], secret: bytes, interface: str | None, timeout: float
) -> None:
    token, hosts = _core.Token(secret), [CheckedHost(address) for address in addresses]
    for host, (probe, version) in zip(hosts, probe_agents(addresses, token, timeout), strict=True):
        if probe.outcome is not Outcome.OPEN:
            host.findings.append(remedies.from_here(host.address, probe))
        elif version != VERSIONS:
            text = f"it has {version or 'no Python'}, and this machine {VERSIONS}"
            host.findings.append(failure("versions", text, remedies.SAME_VERSIONS))
        else:
            host.findings.append(ok("agent", "it answers, and has the same token"))
            only = [Host(host.address, label(host.address))]
            host.start(mesh_of(only, connect(only, token, only[0].name, timeout)))

    arguments = dict.fromkeys(addresses, (interface,))
    machines: dict[str, MachineReport] = _ask_all(
        hosts, "check", arguments, _START_SECONDS + timeout
    )
    for host in hosts:
        if host.address in machines:
            host.findings += machines[host.address].findings
            host.findings += _check_clock(host, timeout)
        report.add(f"Host {label(host.address)}", host.findings)
        host.findings = []

    # A unix socket is no address at which hosts could reach each other.
    reachable = [each for each in hosts if each.checker and each.address.startswith("tcp://")]
    if len(reachable) > 1:
        table, findings = _check_pairs(reachable, interface, timeout)
        with_nccl = [each for each in reachable if machines[each.address].has_nccl]
        findings += [*_compare(machines), *_check_nccl(with_nccl, timeout)]
        report.add("Between the hosts", findings, table)


def _check_nccl(hosts: Sequence[CheckedHost], timeout: float) -> Iterator[Finding]:
    """NCCL makes connections of its own, on an interface of its own choice."""
    hosts = [each for each in hosts if each.checker is not None]
    if len(hosts) < 2:
        return
    first, seconds = hosts[0].address, _NCCL_TIMEOUTS * timeout
    invitation = _ask_all(hosts[:1], "make_nccl_id", {first: ()}, _START_SECONDS).get(first)
    errors = {first: invitation or "a proc does not answer"}
    if isinstance(invitation, bytes):
        arguments = {
            each.address: (invitation, rank, len(hosts), seconds) for rank, each in enumerate(hosts)
        }
        errors = dict.fromkeys(arguments, "a proc does not answer")
        errors |= _ask_all(hosts, "try_nccl", arguments, _START_SECONDS + 2 * seconds)
    if failed := [address for address, error in errors.items() if error]:
        text = (
            f"NCCL fails on {abbreviated([*map(label, failed)])}, so a job would stand still and "
            f"then pass gradients through the hosts' memory: {errors[failed[0]]}"
        )
        yield failure("collectives", text, INTERFACE_REMEDY)
    else:
        yield ok("collectives", "NCCL connects the first GPUs of all, and moves data")


def _check_clock(host: CheckedHost, timeout: float) -> Iterator[Finding]:
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        sent = time.time()
        remote = host.answer(host.checker.clock.call_one(), time.monotonic() + timeout)
        if remote is None:
            return
        uncertainty = (time.time() - sent) / 2
        samples.append((uncertainty, remote - sent - uncertainty))
    uncertainty, ahead = min(samples)
    text = f"{abs(ahead):.3f} s {'ahead of' if ahead > 0 else 'behind'} this machine's"
    if abs(ahead) - uncertainty > _CLOCK_SECONDS:
        yield warning("clock", text, "run NTP on both, or the times in their logs will not agree")
    else:
        yield ok("clock", text)


def _compare(machines: Mapping[str, MachineReport]) -> Iterator[Finding]:
    for topic, remedy in {
        "torch": "install the same version everywhere",
        "processor": "use like machines; or, on CPUs, one ATEN_CPU_CAPABILITY, such as avx2",
    }.items():
        groups = collections.defaultdict(list)
        for address, machine in machines.items():
            groups[getattr(machine, topic)].append(label(address))
        if len(groups) == 1:
            yield ok(topic, f"{next(iter(groups))} on all")
        else:
            listing = "; ".join(
                f"{value} on {abbreviated(names)}" for value, names in groups.items()
            )
            yield failure(topic, f"{listing}: their replicas would compute different bits", remedy)


def _check_pairs(
    hosts: Sequence[CheckedHost], interface: str | None, timeout: float
) -> tuple[list[str], list[Finding]]:
    addresses = [host.address for host in hosts]
    peers = {own: [other for other in addresses if other != own] for own in addresses}
    targets: dict[str, Target] = _ask_all(
        hosts, "open_port", {own: (interface, peers[own]) for own in peers}, _START_SECONDS
    )
    listening = {own: [other for other in peers[own] if other in targets] for own in peers}
    arguments = {own: (peers[own], [targets[x] for x in listening[own]], timeout) for own in peers}
    # Each of the two rounds of probes may wait twice, and so may the handshakes.
    seconds = _START_SECONDS + timeout * (2 + 4 * math.ceil(len(addresses) / PARALLEL_PROBES))

    cells: dict[tuple[str, str], str] = {}
    failed_agents: dict[tuple[str, Outcome], list[str]] = collections.defaultdict(list)
    failed_ports: dict[tuple[str, Outcome], list[str]] = collections.defaultdict(list)
    answers = _ask_all(hosts, "probe_peers", arguments, seconds)
    for own, (at_agent_ports, at_random_ports) in answers.items():
        at_port = dict(zip(listening[own], at_random_ports, strict=True))
        for other, probe in zip(peers[own], at_agent_ports, strict=True):
            second = at_port[other].outcome if other in at_port else None
            cells[own, other] = f"{probe.outcome.value}/{second.value if second else '?'}"
            if probe.outcome is not Outcome.OPEN:
                failed_agents[other, probe.outcome].append(label(own))
            elif second is not None and second is not Outcome.OPEN:
                failed_ports[other, second].append(label(own))

    findings = [
        failure(each.topic, f"on {label(host.address)}, {each.text}", each.remedy)
        for host in hosts
        for each in host.findings
    ]
    for (other, outcome), sources in failed_agents.items():
        findings.append(remedies.between_agents(abbreviated(sources), other, outcome))
    for (other, outcome), sources in failed_ports.items():
        target = targets[other].address
        findings.append(remedies.between_procs(abbreviated(sources), other, target, outcome))
    if not findings and len(targets) == len(addresses):
        findings.append(ok("network", "each reaches each, at the agent's port and a random one"))
    return _table(addresses, cells) if len(addresses) <= _LARGEST_TABLE else [], findings


def _table(addresses: Sequence[str], cells: Mapping[tuple[str, str], str]) -> list[str]:
    rows = [["from \\ to", *map(label, addresses)]]
    rows += [[label(a), *(cells.get((a, b), "-") for b in addresses)] for a in addresses]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, "(at the agent's port / at a random port)"]
