"""`roost lighthouse`, which also takes the flags of `torchft_lighthouse`."""

from __future__ import annotations

import contextlib

import click

from roost import _core
from roost._common.addresses import LIGHTHOUSE_PORT
from roost._common.errors import InputError
from roost._common.options import Number, user_path
from roost._common.output import say
from roost._run.events import Paused, remark_on
from roost._run.membership import cause_of
from roost._run.standalone import StandaloneLighthouse

_SECONDS = Number(float, 0.1)
_SIGNAL_CHECK_SECONDS = 0.25


@click.command(context_settings={"show_default": True})
@click.option(
    "--bind", default=f"*:{LIGHTHOUSE_PORT}", metavar="HOST:PORT", help="Where to listen."
)
@click.option("--state", metavar="DIR", help="Keeps the membership, so that this can be restarted.")
@click.option("--replicas", type=Number(int, 1), default=1, help="How many the job begins with.")
@click.option(
    "--min-replicas",
    "--min_replicas",
    type=Number(int, 1),
    default=1,
    help="Training pauses with fewer than this.",
)
@click.option("--start-timeout", type=_SECONDS, default=60.0, help="Begin with fewer after this.")
@click.option(
    "--silence-timeout",
    type=_SECONDS,
    default=5.0,
    help="Evict a replica after this many seconds without a heartbeat.",
)
@click.option(
    "--hang-timeout",
    type=_SECONDS,
    default=300.0,
    help="Evict a replica that is still busy this many seconds after another has finished a step.",
)
@click.option("--join_timeout_ms", type=Number(int, 0), hidden=True, expose_value=False)
@click.option("--heartbeat_timeout_ms", type=Number(int, 100), hidden=True)
@click.option("--quorum_tick_ms", type=Number(int, 0), hidden=True, expose_value=False)
def lighthouse(
    bind: str,
    state: str | None,
    replicas: int,
    min_replicas: int,
    start_timeout: float,
    silence_timeout: float,
    hang_timeout: float,
    heartbeat_timeout_ms: int | None,
) -> None:
    """Decide the membership of one job whose replicas you start yourself."""
    try:
        server = StandaloneLighthouse(
            bind,
            None if state is None else user_path(state),
            replicas=replicas,
            min_replicas=min_replicas,
            start_timeout=start_timeout,
            silence_timeout=heartbeat_timeout_ms / 1000
            if heartbeat_timeout_ms
            else silence_timeout,
            hang_timeout=hang_timeout,
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    with contextlib.closing(server):
        say(f"Listening at {server.address}")
        while True:
            match event := server.core.next_event(_SIGNAL_CHECK_SECONDS):
                case _core.Removal():
                    cause = cause_of(event.reason, event.detail)
                    say(f"replica {event.replica} is out: {cause}")
                case _core.Pause():
                    say(str(remark_on(Paused(event.replica, event.seconds))))
                case _core.Reason():
                    say(f"The job is over: {_core.describe(event)}. Replicas are turned away.")
