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
from roost._doctor.examiner import Examiner, greet_agents
from roost._doctor.findings import Finding, Report, failure, fine, some_of, warning
from roost._doctor.gpus import INTERFACE_REMEDY
from roost._doctor.knocks import AT_ONCE, Door, Outcome
from roost._doctor.machine import Checkup
from roost._doctor.remedies import label
from roost.actor import ActorError, Future, HostMesh, SupervisionError, this_host
from roost.actor._workers import EDITION, Host, mesh_of, reach

_START_SECONDS = 60  # Python can be that slow from a shared file system.
_CLOCK_SAMPLES = 3
_CLOCK_SECONDS = 1.0
_LARGEST_TABLE = 12
_NCCL_TIMEOUTS = 6  # It takes seconds to start.


@dataclass
class Patient:
    """A machine under examination. It has no examiner if none started, or once that has failed."""

    address: str
    examiner: Any = None
    findings: list[Finding] = field(default_factory=list)

    def start(self, host: HostMesh) -> None:
        self.examiner = host.spawn_procs(name="doctor").spawn("examiner", Examiner)

    def answer(self, call: Future[Any], deadline: float) -> Any:
        """None if there is none."""
        try:
            return call.get(max(0, deadline - time.monotonic()))
        except (SupervisionError, ActorError) as error:
            text = f"a proc has failed: {str(error).strip().splitlines()[-1]}"
            remedy = "see what Python prints there, and check its installation and its limits"
        except TimeoutError:
            text = "a proc does not answer"
            remedy = "check the machine's load and its file system, or raise --timeout"
        self.examiner = None
        self.findings.append(failure("proc", text, remedy))
        return None


def _ask_all(
    patients: Sequence[Patient], endpoint: str, arguments: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """The answers that came, by address. `arguments` has those for each address."""
    deadline = time.monotonic() + seconds
    calls = [
        (each, getattr(each.examiner, endpoint).call_one(*arguments[each.address]))
        for each in patients
        if each.examiner is not None
    ]
    answers = {each.address: each.answer(call, deadline) for each, call in calls}
    return {address: answer for address, answer in answers.items() if answer is not None}


def check_own_proc(timeout: float) -> Finding:
    here, began = Patient(""), time.monotonic()
    try:
        here.start(this_host())
    except (_core.RoostError, OSError) as error:
        return failure("proc", f"no host agent starts: {error}", "install Roost again")
    if not _ask_all([here], "clock", {"": ()}, _START_SECONDS + timeout):
        return here.findings[0]
    return fine("proc", f"one has started and answered in {time.monotonic() - began:.2f} s")


def check_hosts(
    report: Report, addresses: list[str], secret: bytes, interface: str | None, timeout: float
) -> None:
    token, patients = _core.Token(secret), [Patient(address) for address in addresses]
    for patient, (knock, edition) in zip(
        patients, greet_agents(addresses, token, timeout), strict=True
    ):
        if knock.outcome is not Outcome.OPEN:
            patient.findings.append(remedies.from_here(patient.address, knock))
        elif edition != EDITION:
            text = f"it has {edition or 'no Python'}, and this machine {EDITION}"
            patient.findings.append(failure("versions", text, remedies.SAME_VERSIONS))
        else:
            patient.findings.append(fine("agent", "it answers, and has the same token"))
            hosts = [Host(patient.address, label(patient.address))]
            patient.start(mesh_of(hosts, reach(hosts, token, hosts[0].name, timeout)))

    arguments = dict.fromkeys(addresses, (interface,))
    checkups: dict[str, Checkup] = _ask_all(patients, "check", arguments, _START_SECONDS + timeout)
    for patient in patients:
        if patient.address in checkups:
            patient.findings += checkups[patient.address].findings
            patient.findings += _check_clock(patient, timeout)
        report.add(f"Host {label(patient.address)}", patient.findings)
        patient.findings = []

    # A unix socket is no address at which hosts could reach each other.
    examined = [each for each in patients if each.examiner and each.address.startswith("tcp://")]
    if len(examined) > 1:
        table, findings = _check_pairs(examined, interface, timeout)
        with_nccl = [each for each in examined if checkups[each.address].has_nccl]
        findings += [*_compare(checkups), *_check_nccl(with_nccl, timeout)]
        report.add("Between the hosts", findings, table)


def _check_nccl(patients: Sequence[Patient], timeout: float) -> Iterator[Finding]:
    """It has connections of its own, on an interface of its own choice."""
    patients = [each for each in patients if each.examiner is not None]
    if len(patients) < 2:
        return
    first, seconds = patients[0].address, _NCCL_TIMEOUTS * timeout
    invitation = _ask_all(patients[:1], "invite_to_nccl", {first: ()}, _START_SECONDS).get(first)
    troubles = {first: invitation or "a proc does not answer"}
    if isinstance(invitation, bytes):
        arguments = {
            each.address: (invitation, rank, len(patients), seconds)
            for rank, each in enumerate(patients)
        }
        troubles = dict.fromkeys(arguments, "a proc does not answer")
        troubles |= _ask_all(patients, "try_nccl", arguments, _START_SECONDS + 2 * seconds)
    if failed := [address for address, trouble in troubles.items() if trouble]:
        text = (
            f"NCCL fails on {some_of([*map(label, failed)])}, so a job would stand still and then "
            f"pass gradients through the hosts' memory: {troubles[failed[0]]}"
        )
        yield failure("collectives", text, INTERFACE_REMEDY)
    else:
        yield fine("collectives", "NCCL connects the first GPUs of all, and moves data")


def _check_clock(patient: Patient, timeout: float) -> Iterator[Finding]:
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        sent = time.time()
        theirs = patient.answer(patient.examiner.clock.call_one(), time.monotonic() + timeout)
        if theirs is None:
            return
        doubt = (time.time() - sent) / 2
        samples.append((doubt, theirs - sent - doubt))
    doubt, ahead = min(samples)
    text = f"{abs(ahead):.3f} s {'ahead of' if ahead > 0 else 'behind'} this machine's"
    if abs(ahead) - doubt > _CLOCK_SECONDS:
        yield warning("clock", text, "run NTP on both, or the times in their logs will not agree")
    else:
        yield fine("clock", text)


def _compare(checkups: Mapping[str, Checkup]) -> Iterator[Finding]:
    for topic, remedy in {
        "torch": "install the same version everywhere",
        "processor": "use like machines; or, on CPUs, one ATEN_CPU_CAPABILITY, such as avx2",
    }.items():
        groups = collections.defaultdict(list)
        for address, checkup in checkups.items():
            groups[getattr(checkup, topic)].append(label(address))
        if len(groups) == 1:
            yield fine(topic, f"{next(iter(groups))} on all")
        else:
            listing = "; ".join(f"{value} on {some_of(names)}" for value, names in groups.items())
            yield failure(topic, f"{listing}: their replicas would compute different bits", remedy)


def _check_pairs(
    patients: Sequence[Patient], interface: str | None, timeout: float
) -> tuple[list[str], list[Finding]]:
    addresses = [patient.address for patient in patients]
    peers = {own: [other for other in addresses if other != own] for own in addresses}
    doors: dict[str, Door] = _ask_all(
        patients, "open_door", {own: (interface, peers[own]) for own in peers}, _START_SECONDS
    )
    with_doors = {own: [other for other in peers[own] if other in doors] for own in peers}
    arguments = {own: (peers[own], [doors[x] for x in with_doors[own]], timeout) for own in peers}
    # Each of the two rounds of knocks may wait twice, and so may the handshakes.
    seconds = _START_SECONDS + timeout * (2 + 4 * math.ceil(len(addresses) / AT_ONCE))

    cells: dict[tuple[str, str], str] = {}
    at_agents: dict[tuple[str, Outcome], list[str]] = collections.defaultdict(list)
    at_doors: dict[tuple[str, Outcome], list[str]] = collections.defaultdict(list)
    for own, (agent_knocks, door_knocks) in _ask_all(patients, "visit", arguments, seconds).items():
        at_door = dict(zip(with_doors[own], door_knocks, strict=True))
        for other, knock in zip(peers[own], agent_knocks, strict=True):
            second = at_door[other].outcome if other in at_door else None
            cells[own, other] = f"{knock.outcome.value}/{second.value if second else '?'}"
            if knock.outcome is not Outcome.OPEN:
                at_agents[other, knock.outcome].append(label(own))
            elif second is not None and second is not Outcome.OPEN:
                at_doors[other, second].append(label(own))

    findings = [
        failure(each.topic, f"on {label(patient.address)}, {each.text}", each.remedy)
        for patient in patients
        for each in patient.findings
    ]
    for (other, outcome), sources in at_agents.items():
        findings.append(remedies.between_agents(some_of(sources), other, outcome))
    for (other, outcome), sources in at_doors.items():
        door = doors[other].address
        findings.append(remedies.between_procs(some_of(sources), other, door, outcome))
    if not findings and len(doors) == len(addresses):
        findings.append(fine("network", "each reaches each, at the agent's port and a random one"))
    return _table(addresses, cells) if len(addresses) <= _LARGEST_TABLE else [], findings


def _table(addresses: Sequence[str], cells: Mapping[tuple[str, str], str]) -> list[str]:
    rows = [["from \\ to", *map(label, addresses)]]
    rows += [[label(a), *(cells.get((a, b), "-") for b in addresses)] for a in addresses]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, "(at the agent's port / at a random port)"]
