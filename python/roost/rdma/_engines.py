"""This process's transfer engines: where they listen, and which paths they may use."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import warnings
from collections.abc import Iterable
from typing import Literal, TypeVar

from roost import _core
from roost._common.addresses import EVERYWHERE, is_own, join_address, numeric_host, split_address
from roost.actor._runtime import process
from roost.config import get_global_config
from roost.rdma._memory import Memory

T = TypeVar("T")

Backend = Literal["ibverbs", "tcp", "none"]
_Choice = tuple[str, bool]  # The NIC, and whether TCP is allowed.


class RDMATcpFallbackWarning(UserWarning):
    """Between hosts, a buffer is reached by TCP."""


class _Engines:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened: dict[
            tuple[tuple[_core.Token, ...], str, _Choice, int | None], _core.TransferEngine
        ] = {}
        self.exposed: dict[int, Memory] = {}
        self.releases: _core.Releases | None = None


_engines = _Engines()
os.register_at_fork(after_in_child=lambda: vars(_engines).update(vars(_Engines())))


def _choice() -> _Choice:
    settings = get_global_config()
    nic = "off" if settings["rdma_disable_ibverbs"] else settings["rdma_ibverbs_target"]
    return nic.removeprefix("nic:"), settings["rdma_allow_tcp_fallback"]


def is_ibverbs_available() -> bool:
    """Says whether this process has an RDMA card that it can use."""
    try:
        return _core.Paths.usual(_choice()[0]).nic is not None
    except _core.RoostError:  # The one that is named is not.
        return False


def get_rdma_backend() -> Backend:
    """Says what this process would use between hosts: "ibverbs", "tcp" or "none"."""
    if is_ibverbs_available():
        return "ibverbs"
    return "tcp" if _choice()[1] else "none"


def engine_for_host(host: str, gpu: int | None = None) -> _core.TransferEngine:
    """Gives the engine that reaches the buffers of a process on that host."""
    here = process()
    return _engine((here.tokens.get(host, here.core.token),), gpu)


def by_engine(transfers: Iterable[tuple[str, Memory, T]]) -> dict[_core.TransferEngine, list[T]]:
    """Groups transfers, each given with its buffer's host and its local memory.

    It also waits for the work that the calling thread has given those memories' GPUs.
    """
    routes: dict[tuple[str, int | None], list[T]] = {}
    for host, local, transfer in transfers:
        if (route := routes.get((host, local.gpu))) is None:
            local.synchronize()
            route = routes[host, local.gpu] = []
        route.append(transfer)
    grouped: dict[_core.TransferEngine, list[T]] = {}
    for (host, gpu), route in routes.items():
        grouped.setdefault(engine_for_host(host, gpu), []).extend(route)
    return grouped


def _engine(tokens: tuple[_core.Token, ...], gpu: int | None) -> _core.TransferEngine:
    """The engine proves the first token, accepts all, and uses the NIC nearest to the GPU."""
    choices = (tokens, host := _listening_host(), choice := _choice(), gpu)
    with _engines.lock:
        if choices not in _engines.opened:
            paths = _core.Paths.usual(choice[0], gpu)
            paths.tcp = choice[1]
            _engines.opened[choices] = _core.TransferEngine.open(_address(host), tokens, paths)
        return _engines.opened[choices]


def expose(memory: Memory, warns: bool = True) -> _core.BufferHandle:
    here, engines = process(), _engines
    engine = _engine(tuple(dict.fromkeys([here.core.token, *here.tokens.values()])), memory.gpu)
    if engine.paths.nic is None:
        why = engine.paths.why_no_nic
        if not engine.paths.tcp:
            raise _core.RoostError(f"rdma_allow_tcp_fallback is off, and so is verbs: {why}")
        if warns and _choice()[0] != "off":
            warnings.warn(f"between hosts, buffers use TCP: {why}", RDMATcpFallbackWarning, 3)
    with engines.lock:
        if engines.releases is None:
            engines.releases = releases = _core.Releases.make()
            agent = here.agent
            _core.admit_descendants_of(os.getppid() if agent is None else agent.pid)
            arguments = (releases, engines.exposed)
            threading.Thread(target=_release_dropped, args=arguments, daemon=True).start()
    engines.exposed[key := _core.random_id()] = memory
    return engine.expose(memory.span(memory.size), memory.writable, engines.releases, key)


def _release_dropped(releases: _core.Releases, exposed: dict[int, Memory]) -> None:
    while True:
        for key in releases.wait():
            del exposed[key]


def listening_address() -> str:
    """Gives the address for a port that the procs of other hosts are to reach."""
    return _address(_listening_host())


def _listening_host() -> str:
    transport = str(get_global_config().get("default_transport", ""))
    for address in (process().core.host, transport):
        if address.startswith("tcp://"):
            host = split_address(address)[0]
            return socket.gethostname() if host in EVERYWHERE else host
    return socket.gethostname() if transport == "tcp" else "127.0.0.1"


def _address(host: str) -> str:
    """A machine's own name often resolves to loopback, so a name is bound on all addresses."""
    with contextlib.suppress(ValueError):
        if numeric_host(host) == host and is_own(host):
            return join_address(host, 0)
    return join_address(host, 0) + "@tcp://*:0"
