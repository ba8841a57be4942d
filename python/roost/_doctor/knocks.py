"""Tries an address, and tells apart the ways in which that fails. Nothing is ever sent."""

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

AT_ONCE = 64

# How an agent begins its handshake. The protocol's number follows in four bytes.
_MAGIC = b"ROOST\r\n\x1a"


class Outcome(enum.Enum):
    """The values head the cells of the table of hosts."""

    OPEN = "ok"
    NO_NAME = "name"
    NO_ROUTE = "route"
    REFUSED = "refused"
    SILENT = "silent"
    MUTE = "mute"
    STRANGER = "stranger"
    OTHER_PROTOCOL = "protocol"
    TURNED_AWAY = "token"


@dataclass(frozen=True)
class Door:
    address: str
    greeting: bytes = _MAGIC + _core.PROTOCOL.to_bytes(4, "little")
    """What the right process says first. By default that is a host's agent."""


@dataclass(frozen=True)
class Knock:
    outcome: Outcome
    detail: str = ""


def knock_at_all(doors: Sequence[Door], timeout: float) -> list[Knock]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(lambda door: _knock(door, timeout), doors))


def _knock(door: Door, timeout: float) -> Knock:
    try:
        with _connect(door.address, timeout) as connection:
            heard = _listen(connection, len(door.greeting), timeout)
    except (socket.gaierror, UnicodeError):
        return Knock(Outcome.NO_NAME)
    except TimeoutError:
        return Knock(Outcome.SILENT)
    except (ConnectionRefusedError, FileNotFoundError):
        return Knock(Outcome.REFUSED)
    except OSError as error:
        return Knock(Outcome.NO_ROUTE, error.strerror or "")
    if heard == door.greeting:
        return Knock(Outcome.OPEN)
    if heard.startswith(_MAGIC) and len(heard) == len(_MAGIC) + 4:
        return Knock(Outcome.OTHER_PROTOCOL, str(int.from_bytes(heard[-4:], "little")))
    return Knock(Outcome.STRANGER if heard else Outcome.MUTE)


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


def _listen(connection: socket.socket, size: int, timeout: float) -> bytes:
    heard, deadline = b"", time.monotonic() + timeout
    with contextlib.suppress(OSError):
        while len(heard) < size and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (more := connection.recv(size - len(heard))):
                break
            heard += more
    return heard


def open_door(host: str) -> Door:
    """At a random port, for as long as this process lives. It reads nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    door = Door(join_address(host, server.getsockname()[1]), secrets.token_bytes(16))

    def greet() -> None:
        while True:
            with contextlib.suppress(ConnectionError), server.accept()[0] as connection:
                connection.sendall(door.greeting)

    threading.Thread(target=greet, daemon=True).start()
    return door
