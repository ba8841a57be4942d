"""`roost doctor`."""

from __future__ import annotations

import socket
from collections.abc import Iterator

import click

import roost.actor
from roost._common.addresses import listed_hosts
from roost._common.errors import InputError
from roost._common.options import Number, user_path
from roost._doctor.findings import Finding, Report
from roost._doctor.hosts import check_hosts, check_own_proc
from roost._doctor.machine import check_machine, check_schedulers, check_token
from roost.actor._shutdown import shut_down


@click.command()
@click.option(
    "--hosts", multiple=True, metavar="HOST[:PORT],...", help="Machines that run `roost host`."
)
@click.option("--token-file", metavar="FILE", help="[default: $ROOST_TOKEN_FILE, or your own]")
@click.option("--interface", metavar="NAME", help="The hosts' interface for gradients and healing.")
@click.option(
    "--timeout",
    type=Number(float, 0.1, 3600),
    default=5.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for each answer.",
)
def doctor(
    hosts: tuple[str, ...], token_file: str | None, interface: str | None, timeout: float
) -> None:
    """Check this machine, and hosts and the network between them."""
    try:
        addresses = listed_hosts(hosts) if hosts else []
    except ValueError as error:
        raise InputError(f"--hosts: {error}") from None
    # A proc that fails is a finding: the call to it raises.
    roost.actor.unhandled_fault_hook = lambda failure: None
    named = None if token_file is None else user_path(token_file)
    of_token, token = check_token(named, is_needed=bool(addresses))

    def own_findings() -> Iterator[Finding]:
        yield from check_machine(None if addresses else interface).findings
        yield of_token
        yield check_schedulers()
        yield check_own_proc(timeout)

    report = Report()
    report.add(f"This machine, {socket.gethostname()}", own_findings())
    if addresses and token is not None:
        check_hosts(report, addresses, token, interface, timeout)
    shut_down()  # At once: in good order it would wait for stuck procs, and report them again.
    click.get_current_context().exit(report.finish())
