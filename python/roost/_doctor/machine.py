"""The checks that need only one machine."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import ipaddress
import math
import os
import platform
import resource
import shutil
import socket
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roost import _core
from roost._common.addresses import address_of_interface, is_own, numeric_host
from roost._common.gpus import platform_of_torch, take_inventory
from roost._common.nccl import choose_nccl_interface
from roost._common.tokens import default_token_file, read_token
from roost._doctor.findings import Finding, failure, ok, warning
from roost._doctor.gpus import check_gpus

_FEW_DESCRIPTORS = 4096
_LITTLE_SHARED_MEMORY = 256 << 20
_PIDFD_OPEN = 434  # On x86-64 and Arm alike.
_TOOLS = ("sbatch", "srun", "kubectl", "sky", "ssh")
# PyTorch picks the kernels of the first whose flags the CPU has, and their bits differ.
_INSTRUCTION_SETS = {
    "AVX512": {"avx512vl", "avx512bw", "avx512dq", "fma"},
    "AVX2": {"avx2", "fma"},
    "SVE": {"sve"},
}


@dataclass(frozen=True)
class MachineReport:
    findings: list[Finding]
    torch: str
    processor: str
    """The GPU, or else the CPU, that training would use."""
    has_nccl: bool


def check_machine(interface: str | None) -> MachineReport:
    choose_nccl_interface(interface)
    torch, cpu = _version_of("torch") or "missing", _instruction_set()
    versions = (
        f"Roost {_core.VERSION}, protocol {_core.PROTOCOL}, "
        f"Python {platform.python_version()}, torch {torch}"
    )
    findings = [
        ok("versions", versions),
        ok("cpu", f"{cpu}, {len(os.sched_getaffinity(0))} cores"),
        _check_kernel(),
        *_check_interfaces(interface),
        _check_hostname(),
        _check_descriptors(),
        _check_shared_memory(),
        _check_rdma(),
        *check_gpus(found := take_inventory(thorough=True), built_for := platform_of_torch()),
    ]
    uses_gpus = found.gpus and built_for == found.platform
    return MachineReport(
        findings, torch, found.gpus[0].name if uses_gpus else cpu, bool(found.nccl)
    )


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _instruction_set() -> str:
    flags: set[str] = set()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
        flags = set(next((x for x in lines if x.startswith(("flags", "Features"))), "").split())
    best = next((name for name, needed in _INSTRUCTION_SETS.items() if needed <= flags), "DEFAULT")
    return f"{platform.machine()} {os.environ.get('ATEN_CPU_CAPABILITY', best).upper()}"


def _error_of(function: str, *arguments: int | bytes) -> str | None:
    """Tries a C function that opens a descriptor. In conda's Pythons `os` lacks the newer ones."""
    descriptor = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if descriptor < 0:
        return os.strerror(ctypes.get_errno())
    os.close(descriptor)
    return None


def _check_kernel() -> Finding:
    has_pidfds = _error_of("syscall", _PIDFD_OPEN, os.getpid(), 0) is None
    features = {
        "pidfd_open (procs may outlive their controller by a second)": has_pidfds,
        "process_vm_readv (buffers and healing use TCP within a host too)": (
            _core.can_copy_between_processes()
        ),
        "robust futexes (a death is noticed only once its memory is freed)": (
            _core.has_robust_futexes()
        ),
    }
    if lacking := [name for name, is_there in features.items() if not is_there]:
        remedy = "Roost works without them; for full speed use Linux itself, not a sandbox's kernel"
        return warning("kernel", f"{platform.release()} lacks {', '.join(lacking)}", remedy)
    return ok("kernel", f"{platform.release()} has all that Roost uses")


def _is_loopback(numeric: str) -> bool:
    return ipaddress.ip_address(numeric).is_loopback


def _check_interfaces(chosen: str | None) -> Iterator[Finding]:
    found = _core.interfaces()
    listing = "; ".join(
        " ".join([name, *(address for other, address in found if other == name)])
        for name in dict(found)
    )
    if all(_is_loopback(address) for _, address in found):
        remedy = "to work with other machines, give this one a network interface"
        yield warning("interfaces", f"none leads to another machine: {listing}", remedy)
    else:
        yield ok("interfaces", listing)
    if chosen is not None:
        try:
            yield ok("--interface", f"{chosen} has {address_of_interface(chosen)}")
        except ValueError as error:
            yield failure("--interface", str(error), "name an interface that every host has")


def _check_hostname() -> Finding:
    name = socket.gethostname()
    remedy = (
        f"map {name} to this machine's network address in /etc/hosts, "
        "or use addresses and --interface"
    )
    try:
        address = numeric_host(name)
    except ValueError:
        return warning("hostname", f"{name} does not resolve", remedy)
    if _is_loopback(address):
        return warning("hostname", f"{name} is {address}, which no other machine reaches", remedy)
    if not is_own(address):
        return warning("hostname", f"{name} is {address}, which no interface here has", remedy)
    return ok("hostname", f"{name} is {address}")


def _check_descriptors() -> Finding:
    # A host's agent raises the soft limit to the hard one by itself.
    soft, hard = (
        math.inf if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    text = f"up to {soft}, which can be raised to {hard}"
    if hard < _FEW_DESCRIPTORS:
        remedy = f"raise the hard limit (`ulimit -Hn`, LimitNOFILE) to {_FEW_DESCRIPTORS} or more"
        return warning("descriptors", text, remedy)
    return ok("descriptors", text)


def _check_shared_memory() -> Finding:
    if (error := _error_of("memfd_create", b"roost-doctor", 0)) is not None:
        remedy = "allow that system call in the container's or the service's seccomp profile"
        return failure("shared memory", f"memfd_create fails: {error}", remedy)
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        free = 0
    text = f"{free >> 20:,} MiB free in /dev/shm"
    if free < _LITTLE_SHARED_MEMORY:
        remedy = "PyTorch's data loaders and NCCL need more: docker run --shm-size=8g, or the like"
        return warning("shared memory", text, remedy)
    return ok("shared memory", text)


def _check_rdma() -> Finding:
    try:
        _core.check_fabric_settings()
    except ValueError as error:
        return warning("rdma", f"verbs is off: {error}", "correct it, here or in NCCL's files")
    try:
        paths = _core.Paths.usual("")
    except (ValueError, _core.RoostError) as error:
        return failure("rdma", str(error), "correct ROOST_NIC, or unset it")
    if paths.nic is None:
        return ok("rdma", f"buffers and healing use TCP between hosts: {paths.why_no_nic}")
    if (lockable := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        text = f"verbs on {paths.nic}, for at most {lockable >> 20:,} MiB; the rest goes by TCP"
        return warning("rdma", text, "set `ulimit -l unlimited`, or LimitMEMLOCK=infinity")
    return ok("rdma", f"verbs on {paths.nic}")


def check_schedulers() -> Finding:
    found = [tool for tool in _TOOLS if shutil.which(tool)]
    missing = [tool for tool in _TOOLS if tool not in found]
    for package in ("kubernetes", "skypilot"):
        version = _version_of(package)
        (found if version else missing).append(f"the {package} package {version or ''}".strip())
    return ok(
        "schedulers",
        f"found: {', '.join(found) or 'none'}; not found: {', '.join(missing) or 'none'}",
    )


def check_token(named: Path | None, is_needed: bool) -> tuple[Finding, bytes | None]:
    """Unlike the other commands, this makes no token where there is none."""
    named = named or (Path(name) if (name := os.environ.get("ROOST_TOKEN_FILE")) else None)
    path = named or default_token_file()
    remedy = "copy the hosts' token file there, or name it with --token-file"
    try:
        if named is None and not is_needed and not path.exists():
            return ok("token", f"{path} will be made at its first use"), None
        if not path.is_file():
            return failure("token", f"there is no file {path}", remedy), None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            token, mode = read_token(path), path.stat().st_mode & 0o777
    except (OSError, ValueError) as error:
        return failure("token", str(error), remedy), None
    if mode & 0o077:
        text = f"{path} has mode {mode:04o}: other users could run code on the hosts"
        return failure("token", text, "run chmod 600 on it, or replace the token everywhere"), token
    return ok("token", f"{path}, mode {mode:04o}"), token
