"""This process's end of all transfers: where it listens, and which paths it may use."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import warnings
from typing import Literal

from roost import _core
from roost._common.addresses import EVERYWHERE, is_own, join_address, numeric_host, split_address
from roost.actor._runtime import process
from roost.config import get_global_config
from roost.rdma._memory import Memory

Backend = Literal["ibverbs", "tcp", "none"]
_Choice = tuple[str, bool]  # The NIC, and whether TCP is allowed.


class RDMATcpFallbackWarning(UserWarning):
    """Between hosts, a buffer is reached by TCP."""


class _Stations:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened: dict[
            tuple[tuple[_core.Token, ...], str, _Choice, int | None], _core.Station
        ] = {}
        self.exposed: dict[int, Memory] = {}
        self.releases: _core.Releases | None = None


_stations = _Stations()
os.register_at_fork(after_in_child=lambda: vars(_stations).update(vars(_Stations())))


def _choice() -> _Choice:
    settings = get_global_config()
    nic = "off" if settings["rdma_disable_ibverbs"] else settings["rdma_ibverbs_target"]
    return nic.removeprefix("nic:"), settings["rdma_allow_tcp_fallback"]


def is_ibverbs_available() -> bool:
    try:
        return _core.Paths.usual(_choice()[0]).nic is not None
    except _core.RoostError:  # The one that is named is not.
        return False


def is_rdma_available() -> bool:
    warnings.warn("use is_ibverbs_available() or get_rdma_backend()", DeprecationWarning, 2)
    return is_ibverbs_available()


def get_rdma_backend() -> Backend:
    """What this process would use between hosts."""
    if is_ibverbs_available():
        return "ibverbs"
    return "tcp" if _choice()[1] else "none"


def station_towards(host: str, gpu: int | None = None) -> _core.Station:
    """For the buffers of a process on that host."""
    here = process()
    return _station((here.tokens.get(host, here.core.token),), gpu)


def _station(tokens: tuple[_core.Token, ...], gpu: int | None) -> _core.Station:
    """It proves the first token, admits all, and uses the NIC that is nearest to the GPU."""
    key = (tokens, host := _listening_host(), choice := _choice(), gpu)
    with _stations.lock:
        if key not in _stations.opened:
            paths = _core.Paths.usual(choice[0], gpu)
            paths.tcp = choice[1]
            _stations.opened[key] = _core.Station.open(_address(host), tokens, paths)
        return _stations.opened[key]


def expose(memory: Memory, warns: bool = True) -> _core.BufferHandle:
    here, stations = process(), _stations
    station = _station(tuple(dict.fromkeys([here.core.token, *here.tokens.values()])), memory.gpu)
    if station.paths.nic is None:
        why = station.paths.why_no_nic
        if not station.paths.tcp:
            raise _core.RoostError(f"rdma_allow_tcp_fallback is off, and so is verbs: {why}")
        if warns and _choice()[0] != "off":
            warnings.warn(f"between hosts, buffers use TCP: {why}", RDMATcpFallbackWarning, 3)
    with stations.lock:
        if stations.releases is None:
            stations.releases = releases = _core.Releases.make()
            agent = here.agent
            _core.admit_descendants_of(os.getppid() if agent is None else agent.pid)
            arguments = (releases, stations.exposed)
            threading.Thread(target=_let_go, args=arguments, daemon=True).start()
    stations.exposed[ticket := _core.random_id()] = memory
    span = (memory.gpu, memory.address, memory.size)
    return station.expose(span, memory.writable, stations.releases, ticket)


def _let_go(releases: _core.Releases, exposed: dict[int, Memory]) -> None:
    while True:
        for ticket in releases.wait():
            del exposed[ticket]


def listening_address() -> str:
    """For a port that the procs of other hosts are to reach."""
    return _address(_listening_host())


def _listening_host() -> str:
    transport = str(get_global_config().get("default_transport", ""))
    for address in (process().core.host, transport):
        if address.startswith("tcp://"):
            host = split_address(address)[0]
            return socket.gethostname() if host in EVERYWHERE else host
    return socket.gethostname() if transport == "tcp" else "127.0.0.1"


def _address(host: str) -> str:
    """To a machine itself its name often leads to loopback, so a name is left to the others."""
    with contextlib.suppress(ValueError):
        if numeric_host(host) == host and is_own(host):
            return join_address(host, 0)
    return join_address(host, 0) + "@tcp://*:0"
