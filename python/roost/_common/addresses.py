"""Addresses of hosts and lighthouses, as users write them."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from roost._core import check_address, interfaces

HOST_PORT = 26600
LIGHTHOUSE_PORT = 29510
EVERYWHERE = ("*", "::", "0.0.0.0")


def split_address(address: str, default_port: int = LIGHTHOUSE_PORT) -> tuple[str, int]:
    """Parses HOST or HOST:PORT, with an optional `tcp://` or `http://` in front.

    An IPv6 address needs brackets if a port follows it.
    """
    try:
        text = address.strip()
        if re.fullmatch(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", text):
            text = f"[{text}]"
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        is_plain = parts.path in ("", "/") and re.fullmatch(r"[^\s@]+", parts.netloc)
        if parts.scheme in ("tcp", "http") and parts.hostname and is_plain:
            return parts.hostname, default_port if parts.port is None else parts.port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not an address like host:{default_port}")


def join_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def listed_hosts(values: Iterable[str]) -> list[str]:
    """Returns the addresses in the values of --hosts, which commas or white space separate."""
    addresses = []
    for item in filter(None, re.split(r"[,\s]+", " ".join(values))):
        is_local = item.startswith("ipc://")
        addresses.append(item if is_local else join_address(*split_address(item, HOST_PORT)))
        check_address(addresses[-1])
    if not addresses:
        raise ValueError("no host is named")
    if len(set(addresses)) < len(addresses):
        raise ValueError(f"{max(addresses, key=addresses.count)} is named twice")
    return addresses


def numeric_host(host: str) -> str:
    """Resolves a name. It prefers an address that is not loopback, and then IPv4 to IPv6."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot find the host {host!r}: {error}") from None
    return min((str(entry[4][0]) for entry in found), key=lambda ip: (_is_loopback(ip), ":" in ip))


def network_host(host: str, peers: Iterable[str] = ()) -> str:
    """Resolves a name to an address that other machines, such as these peers, can use.

    Debian maps a machine's own name to 127.0.1.1. For that name, this returns the address from
    which the machine reaches a peer, or else the one on its default route.
    """
    if not is_own_name_on_loopback(host):
        return numeric_host(host)
    for peer in peers:
        with contextlib.suppress(ValueError, OSError):
            if not _is_loopback(ip := numeric_host(peer)):
                return _source_ip(ip, HOST_PORT)
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
    outward = [interface for interface, target, *_ in routes if target == "00000000"]
    ranked = [
        (_is_loopback(ip), interface not in outward, ":" in ip, index, ip)
        for index, (interface, ip) in enumerate(interfaces())
    ]
    return min(ranked)[-1]


def is_own_name_on_loopback(host: str) -> bool:
    """Whether this is the machine's own name, and resolves to loopback.

    A user who writes `localhost` or a number means loopback, but one who writes this name does not.
    """
    name, own = (each.lower().partition(".")[0] for each in (host, socket.gethostname()))
    try:
        return name == own != "localhost" and _is_loopback(numeric_host(host))
    except ValueError:
        return False


def lighthouse_address(address: str) -> str:
    host, port = split_address(address)
    return join_address(network_host(host), port)


def address_of_interface(name: str, prefer_ipv6: bool = False) -> str:
    found = [address for interface, address in interfaces() if interface == name]
    if not found:
        names = ", ".join(dict(interfaces()))
        raise ValueError(f"{socket.gethostname()} has no interface {name!r} that is up: {names}")
    return min(found, key=lambda address: (":" in address) != prefer_ipv6)


def interface_with(host: str) -> str | None:
    return next((name for name, address in interfaces() if address == host), None)


def is_own(host: str) -> bool:
    """Whether this machine can listen at that numeric address."""
    try:
        with socket.socket(_family_of(host)) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def own_address_towards(address: str) -> str:
    """Returns an address to listen at, with any port, on the interface that leads there."""
    return join_address(_source_ip(*split_address(address)), 0)


def _source_ip(host: str, port: int) -> str:
    """Connecting a UDP socket chooses the route, and sends no packet."""
    with socket.socket(_family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
