"""Addresses of a standalone lighthouse, as users write them."""

from __future__ import annotations

import socket
from urllib.parse import urlsplit

DEFAULT_PORT = 29510


def split_address(address: str) -> tuple[str, int]:
    """HOST or HOST:PORT, after `tcp://`, `http://` or nothing. An IPv6 host is in brackets."""
    try:
        text = address.strip()
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        if parts.scheme in ("tcp", "http") and parts.hostname and parts.path in ("", "/"):
            return parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not an address like host:{DEFAULT_PORT}")


def join_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def lighthouse_address(address: str) -> str:
    """With a numeric host, and by IPv4 if the name has both kinds."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot find the host {host!r}: {error}") from None
    return join_address(str(min(found, key=lambda entry: entry[0])[4][0]), port)


def own_address_towards(address: str) -> str:
    """Any port of the interface that leads there. No packet is sent to find it."""
    host, port = split_address(address)
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
    ) as way:
        way.connect((host, port))
        return join_address(way.getsockname()[0], 0)
