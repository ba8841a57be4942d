"""Connects to an address, and finds out in which way that fails. Nothing is ever sent."""

from __future__ import annotations

import contextlib
import enum
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from roost import _core
from roost._common.addresses import HOST_PORT, join_address, split_address

PARALLEL_PROBES = 64

# How an agent begins its handshake. The protocol's number follows in four bytes.
_MAGIC = b"ROOST\r\n\x1a"


class Outcome(enum.Enum):
    """Each value is the word that the table of hosts shows."""

    OPEN = "ok"
    NO_NAME = "name"
    NO_ROUTE = "route"
    REFUSED = "refused"
    SILENT = "silent"
    MUTE = "mute"
    NOT_ROOST = "stranger"
    OTHER_PROTOCOL = "protocol"
    BAD_TOKEN = "token"


@dataclass(frozen=True)
class Target:
    address: str
    banner: bytes = _MAGIC + _core.PROTOCOL.to_bytes(4, "little")
    """What the right process says first. By default that is a host's agent."""


@dataclass(frozen=True)
class Probe:
    outcome: Outcome
    detail: str = ""


def probe_all(targets: Sequence[Target], timeout: float) -> list[Probe]:
    with ThreadPoolExecutor(PARALLEL_PROBES) as pool:
        return list(pool.map(lambda target: _probe(target, timeout), targets))


def _probe(target: Target, timeout: float) -> Probe:
    try:
        with _connect(target.address, timeout) as connection:
            received = _receive(connection, len(target.banner), timeout)
    except (socket.gaierror, UnicodeError):
        return Probe(Outcome.NO_NAME)
    except TimeoutError:
        return Probe(Outcome.SILENT)
    except (ConnectionRefusedError, FileNotFoundError):
        return Probe(Outcome.REFUSED)
    except OSError as error:
        return Probe(Outcome.NO_ROUTE, error.strerror or "")
    if received == target.banner:
        return Probe(Outcome.OPEN)
    if received.startswith(_MAGIC) and len(received) == len(_MAGIC) + 4:
        return Probe(Outcome.OTHER_PROTOCOL, str(int.from_bytes(received[-4:], "little")))
    return Probe(Outcome.NOT_ROOST if received else Outcome.MUTE)


def _connect(address: str, timeout: float) -> socket.socket:
    if not address.startswith("ipc://"):
        return socket.create_connection(split_address(address, HOST_PORT), timeout)
    path = address.removeprefix("ipc://")
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect("\0" + path[1:] if path.startswith("@") else path)
    except OSError:
        connection.close()
        raise
    return connection


def _receive(connection: socket.socket, size: int, timeout: float) -> bytes:
    received, deadline = b"", time.monotonic() + timeout
    with contextlib.suppress(OSError):
        while len(received) < size and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (more := connection.recv(size - len(received))):
                break
            received += more
    return received


def open_port(host: str) -> Target:
    """Listens at a random port for as long as this process lives, and reads nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    target = Target(join_address(host, server.getsockname()[1]), secrets.token_bytes(16))

    def send_banners() -> None:
        while True:
            with contextlib.suppress(ConnectionError), server.accept()[0] as connection:
                connection.sendall(target.banner)

    threading.Thread(target=send_banners, daemon=True).start()
    return target
