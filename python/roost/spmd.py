"""Runs programs that were written for torchrun on a mesh of procs."""

from __future__ import annotations

import enum
import functools
import os
import runpy
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from roost._common.addresses import is_own_name_on_loopback, network_host, split_address
from roost.actor import Actor, Future, Point, ProcMesh, context, endpoint, returns_future
from roost.actor._main_thread import on_main_thread
from roost.actor._runtime import process

__all__ = ["AddrType", "SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


class AddrType(enum.Enum):
    """Asks for an IP address in place of a host's name."""

    Default = socket.AF_UNSPEC
    """Whichever the resolver gives first."""
    IPv4 = socket.AF_INET
    """An IPv4 address."""
    IPv6 = socket.AF_INET6
    """An IPv6 address."""


class SPMDActor(Actor):
    """One rank of such a program. The last dimension of its mesh is the one within a host."""

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """Gives this host's name as the others reach it, and a free port on it."""
        return _host_and_port(use_ipaddr)

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Sets the variables that torchrun sets."""
        _set_variables(context().actor_instance.rank, master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Sets them too, and runs `["script.py", ...]` or `["-m", "module", ...]` as main."""
        if isinstance(script_args, str) or list(script_args) in ([], ["-m"]):
            raise ValueError(
                "No script or module specified; give ['script.py', ...] or ['-m', ...]"
            )
        _set_variables(context().actor_instance.rank, master_addr, master_port)
        if process().agent is None:
            on_main_thread(lambda: _run_as_main(*script_args))
        else:
            _run_as_main(*script_args)
        return True


def _host_and_port(use_ipaddr: AddrType | None) -> tuple[str, int]:
    agent = process().core.host
    host = split_address(agent)[0] if agent.startswith("tcp://") else "localhost"
    family = socket.AF_UNSPEC if use_ipaddr is None else use_ipaddr.value
    family, _, _, _, address = socket.getaddrinfo(host, 0, family, socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.bind(("", 0))
        misleads = family == socket.AF_INET and is_own_name_on_loopback(host)
        ip = network_host(host) if misleads else str(address[0])
        return host if use_ipaddr is None else ip, probe.getsockname()[1]


def _set_variables_within(procs: ProcMesh, master_addr: str, master_port: int) -> None:
    index = procs._region.ranks().index(process().core.rank)
    _set_variables(Point(index, procs.extent), master_addr, master_port)


def _set_variables(point: Point, master_addr: str, master_port: int) -> None:
    rank, world = point.rank, point.extent.nelements
    local_world = point.extent.sizes[-1] if point.extent else 1
    variables = {
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": master_port,
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": rank % local_world,
        "LOCAL_WORLD_SIZE": local_world,
        "GROUP_RANK": rank // local_world,
        "GROUP_WORLD_SIZE": world // local_world,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world,
        "ROLE_NAME": "rank",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _run_as_main(program: str, *arguments: str) -> None:
    try:
        if program == "-m":
            sys.argv = list(arguments)
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [program, *arguments]
            sys.path.insert(0, str(Path(program).resolve().parent))
            runpy.run_path(program, run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise RuntimeError(f"{sys.argv[0]} exited with {request.code!r}") from None


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Sets torchrun's variables in every proc. Without an address and port, rank 0 picks them.

    Args:
        proc_mesh: The procs. Their last dimension is the one within a host.
        master_addr: The host of the rendezvous.
        master_port: Its port.
        use_ipaddr: Has rank 0 give an IP address of this kind in place of its host's name.
    """
    if (master_addr is None) != (master_port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    if master_addr is None or master_port is None:
        first = proc_mesh.slice(**dict.fromkeys(proc_mesh.extent, 0))
        master_addr, master_port = await first._run(functools.partial(_host_and_port, use_ipaddr))
    await proc_mesh._set_up(
        functools.partial(_set_variables_within, proc_mesh, master_addr, master_port)
    )


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Like `setup_torch_elastic_env_async`, but blocks until the variables are set."""
    start = returns_future(setup_torch_elastic_env_async)
    done: Future[None] = start(proc_mesh, master_addr, master_port, use_ipaddr)
    done.get()
