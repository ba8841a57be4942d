"""Starts and attaches workers: host agents that listen for controllers on other machines."""

from __future__ import annotations

import enum
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from roost import _core
from roost._common.addresses import is_own_name_on_loopback, split_address
from roost._common.tokens import read_token
from roost._common.unsupported import unsupported
from roost.actor._meshes.bootstrap import start_agent
from roost.actor._meshes.procs import Attachment, HostMesh
from roost.actor._messaging.future import CallFuture, Future, in_background
from roost.actor._runtime import process, started_process
from roost.config import configure, duration_of

TokenFile = str | os.PathLike[str] | None

VERSIONS = f"Roost {_core.VERSION} on Python {sys.version_info[0]}.{sys.version_info[1]}"
GRACE_SECONDS = 120.0
NOTICES = (signal.SIGTERM, signal.SIGUSR1)

_TRUST_ALL = "trust_all_connections"


@dataclass(frozen=True)
class Host:
    address: str
    """Where the other hosts reach it."""
    name: str
    """The name of its machine, for people and for its scheduler."""
    via: str | None = None
    """A tunnel to it, for a controller that is outside its network."""


def _token(token_file: TokenFile, ca: object, private_key: object) -> _core.Token:
    if private_key is not None or ca not in (None, _TRUST_ALL):
        raise NotImplementedError(
            "Roost has no TLS; give token_file in place of ca and private_key"
        )
    if ca is not None:
        if token_file is not None:
            raise ValueError(f"give either token_file or ca={_TRUST_ALL!r}")
        warnings.warn(
            f"with ca={_TRUST_ALL!r}, anyone who can reach a worker can run code on it; "
            "give token_file instead",
            stacklevel=3,
        )
        return _core.Token(_TRUST_ALL.encode())
    if not (path := token_file or os.environ.get("ROOST_TOKEN_FILE")):
        raise ValueError(
            "workers demand the job's token: put the same secret in a file on each machine, and "
            "name it with token_file or the variable ROOST_TOKEN_FILE"
        )
    return _core.Token(read_token(Path(path)))


def listen(
    address: str, token: _core.Token, grace: float = GRACE_SECONDS, once: float | None = None
) -> _core.LocalAgent:
    """Starts a host agent that serves as a worker at the address."""
    _core.check_address(address.partition("@tcp://")[0])
    if address.startswith("tcp://") and "@" not in address:
        host, port = split_address(address)
        if is_own_name_on_loopback(host):  # The others know this machine by that name.
            address += f"@tcp://*:{port}"
    program = os.fsencode(sys.executable)
    return start_agent(token, _core.Worker(address, program, VERSIONS, grace, once))


def serve(agent: _core.LocalAgent, announce: Callable[[], None] = lambda: None) -> None:
    """Waits for the worker to end. On the main thread it also passes notices on to it."""
    notices = NOTICES if threading.current_thread() is threading.main_thread() else ()
    usual = {each: signal.signal(each, lambda *_: agent.give_notice()) for each in notices}
    try:
        announce()
        while not agent.wait(0.5):
            pass
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        in_good_order = agent.stop()
    if not in_good_order:
        raise _core.RoostError("the worker's host agent was killed, or has crashed")


def run_worker_loop_until_shutdown(
    *, address: str, token_file: TokenFile = None, ca: Any = None, private_key: Any = None
) -> None:
    """Serves this machine as a host, until a controller shuts it down.

    Args:
        address: `tcp://HOST:PORT` or `ipc://PATH`; or `ADVERTISED@BIND`, each in such a form.
        token_file: The file with the job's token. By default the variable ROOST_TOKEN_FILE names
            it.
        ca: With "trust_all_connections", no token is needed.
        private_key: Must be None, since Roost has no TLS.
    """
    serve(listen(address, _token(token_file, ca, private_key)))


def run_worker_loop_forever(
    *, address: str, token_file: TokenFile = None, ca: Any = None, private_key: Any = None
) -> NoReturn:
    """Like `run_worker_loop_until_shutdown`, and then ends the program."""
    serve(listen(address, _token(token_file, ca, private_key)))
    sys.exit(0)


def start_worker_loop_forever(
    *, address: str, token_file: TokenFile = None, ca: Any = None, private_key: Any = None
) -> Future[None]:
    """Like `run_worker_loop_until_shutdown`, but returns once the worker listens."""
    agent = listen(address, _token(token_file, ca, private_key))
    return in_background(lambda: serve(agent))


def attach_to_workers(
    *,
    workers: Sequence[str | Future[str]],
    token_file: TokenFile = None,
    ca: Any = None,
    private_key: Any = None,
    name: str | None = None,
) -> HostMesh:
    """Gives the mesh `{hosts: n}` of some workers, which may still be starting.

    Args:
        workers: Their addresses, or futures for those.
        token_file: As for `run_worker_loop_until_shutdown`, and so are `ca` and `private_key`.
        name: What errors call these hosts.
    """
    if isinstance(workers, str) or not workers:
        raise ValueError(f"workers takes a list of one address or more, not {workers!r}")
    token = _token(token_file, ca, private_key)
    addresses = [worker if isinstance(worker, str) else worker.get() for worker in workers]
    return _attach([address.partition("@tcp://")[0] for address in addresses], token, name)


def _attach(addresses: list[str], token: _core.Token, name: str | None) -> HostMesh:
    hosts = [Host(address, address) for address in addresses]
    return mesh_of(hosts, connect(hosts, token, name or "the hosts"))


def connect(
    hosts: Sequence[Host], token: _core.Token, name: str, timeout: float | None = None
) -> CallFuture[list[str]]:
    """Tells this host's agent how to reach the hosts. Gives the versions that each of them runs."""
    here = process()
    here.tokens |= {host.address: token for host in hosts}
    reaching = here.core.attach(
        [host.address for host in hosts],
        token,
        duration_of("mesh_attach_config_timeout") if timeout is None else timeout,
        duration_of("host_silence_timeout"),
        [host.via or "" for host in hosts],
    )
    return CallFuture(here, reaching, None, (name, ""), _texts)


def _texts(bodies: Sequence[Any]) -> list[str]:
    return [bytes(body).decode(errors="replace") for body in bodies]


def mesh_of(hosts: Sequence[Host], reached: CallFuture[list[str]]) -> HostMesh:
    region = _core.Region.whole(["hosts"], [len(hosts)])
    attachment = Attachment(reached._without_result())
    return HostMesh([host.address for host in hosts], region, attachment)


def check_versions(hosts: Sequence[Host], versions: Sequence[str]) -> None:
    for host, version in zip(hosts, versions, strict=True):
        if version != VERSIONS:
            raise ValueError(
                f"the host {host.name} has {version or 'no Python'}, and this machine {VERSIONS}; "
                "install the same versions everywhere"
            )


def hosts_from_config(name: str) -> HostMesh:
    """Starts two workers on this machine to try programs on. They end with this process."""
    token = process().core.token
    addresses = [f"ipc://@roost-{_core.random_id():016x}" for _ in range(2)]
    for address in addresses:
        agent = listen(address, token)
        process().workers.append(agent)
    return _attach(addresses, token, name)


class ChannelTransport(enum.Enum):
    """The choices for `enable_transport`."""

    Unix = "ipc"
    """Buffers are reached only from this machine."""
    Local = "ipc"  # noqa: PIE796
    """The same as `Unix`."""
    TcpWithHostname = "tcp"
    """Buffers are reached at this machine's host name."""
    TcpWithLocalhost = "tcp"  # noqa: PIE796
    """The same as `TcpWithHostname`."""
    Tls = "tls"
    """Is refused, since Roost has no TLS."""


_transport = "ipc"


def enable_transport(transport: ChannelTransport | str) -> None:
    """Says where this machine's buffers listen. Messages need no transport to be chosen.

    Args:
        transport: "ipc" for this machine alone, "tcp" for its host name, or an address.
    """
    global _transport
    chosen = transport.value if isinstance(transport, ChannelTransport) else transport
    if "tls" in chosen.partition(":")[0]:
        unsupported("the tls transport")
    if chosen not in ("ipc", "tcp"):
        _core.check_address(chosen)
    if chosen != _transport and started_process() is not None:
        raise RuntimeError("enable_transport() must be called before any other use of Roost")
    _transport = chosen
    configure(default_transport=chosen)
