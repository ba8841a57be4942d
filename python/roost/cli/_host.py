"""`roost host`."""

from __future__ import annotations

import os
import socket

import click

from roost import _core
from roost._common.addresses import (
    EVERYWHERE,
    HOST_PORT,
    address_of_interface,
    join_address,
    split_address,
)
from roost._common.errors import InputError
from roost._common.options import Number, user_path
from roost._common.output import say
from roost._common.private_files import save_private
from roost._common.tokens import read_token, user_token_file
from roost._launch.signals import on_hangup
from roost.actor._workers import GRACE_SECONDS, listen, serve


@click.command()
@click.option(
    "--bind",
    "--address",
    default=f"*:{HOST_PORT}",
    show_default=True,
    metavar="HOST:PORT",
    help="Where to listen. Port 0 is any that is free.",
)
@click.option("--interface", metavar="NAME", help="Listen at this interface's address only.")
@click.option("--advertise", metavar="HOST[:PORT]", help="Where others reach this host.")
@click.option("--token-file", metavar="FILE", help="[default: $ROOST_TOKEN_FILE, or your own]")
@click.option("--address-file", metavar="FILE", help="Gets the address, once it is listened at.")
@click.option(
    "--once",
    type=Number(float, 0.1),
    metavar="SECONDS",
    help="End with the last proc, or after this long if none has come.",
)
@click.option(
    "--grace",
    type=Number(float, 0),
    default=GRACE_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long procs get to end after SIGTERM, SIGUSR1 or SIGHUP.",
)
def host(
    bind: str,
    interface: str | None,
    advertise: str | None,
    token_file: str | None,
    address_file: str | None,
    once: float | None,
    grace: float,
) -> None:
    """Serve this machine as a host, for controllers that have the token."""
    try:
        token_path = user_token_file() if token_file is None else user_path(token_file)
        token = _core.Token(read_token(token_path))
        address = _address(bind, interface, advertise)
    except (ValueError, OSError) as error:
        raise InputError(str(error)) from None
    agent = listen(address, token, grace, once)
    reached_at = _for_others(agent.address)
    on_hangup(lambda *_: agent.give_notice())

    def announce() -> None:
        if address_file is not None:
            save_private(user_path(address_file), os.fsencode(reached_at) + b"\n")
        say(f"Listening at {reached_at}, with the token in {token_path}")

    serve(agent, announce)


def _address(bind: str, interface: str | None, advertise: str | None) -> str:
    if bind.startswith("ipc://") or "@" in bind:
        if (interface, advertise) != (None, None):
            raise ValueError("--interface and --advertise go with --bind HOST:PORT")
        return bind
    host, port = split_address(f"*:{bind}" if bind.isdecimal() else bind, HOST_PORT)
    if interface is not None:
        if host not in EVERYWHERE:
            raise ValueError("give either --interface or a host in --bind")
        host = address_of_interface(interface, prefer_ipv6=host == "::")
    own = join_address(host, port)
    return own if advertise is None else f"{join_address(*split_address(advertise, port))}@{own}"


def _for_others(address: str) -> str:
    if not address.startswith("tcp://"):
        return address
    host, port = split_address(address, HOST_PORT)
    return join_address(socket.gethostname() if host in EVERYWHERE else host, port)
