"""`roost dashboard` and `roost report`."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._common.output import say
from roost.dashboard._extra import require_extra

if TYPE_CHECKING:
    from roost.dashboard._run import Run
    from roost.dashboard._server import Dashboard

_USUAL_PORT = 29520
_USUAL_NAMES = {"html": "report.html", "perfetto": "trace.pftrace", "tensorboard": "tensorboard"}


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--bind",
    metavar="HOST:PORT",
    help=f"Where to listen.  [default: 127.0.0.1:{_USUAL_PORT}, or any port if that is taken]",
)
def dashboard(folders: tuple[str, ...], bind: str | None) -> None:
    """Serve a live page of some runs, and their numbers for Prometheus."""
    require_extra("numpy", "plotly", "prometheus_client")
    from roost.dashboard._run import open_runs

    with _listen(open_runs(folders), bind) as server:
        if not server.is_private:
            say("warning: whoever can reach this port can read the runs' settings and tracebacks")
        say(f"Dashboard:  {server.url}\nPrometheus: {server.url}metrics")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(_USUAL_NAMES)),
    default="html",
    help="The dashboard's page, a trace, or TensorBoard's folder.  [default: html]",
)
@click.option("--out", metavar="PATH", help="Where to write.  [default: in the first RUN]")
def report(folders: tuple[str, ...], kind: str, out: str | None) -> None:
    """Write some runs as one HTML file that works offline, or one for another viewer."""
    require_extra(*(("numpy", "plotly") if kind == "html" else (kind,)))
    from roost.dashboard._run import open_runs

    runs = open_runs(folders)
    if kind != "html" and len(runs) > 1:
        raise InputError(f"--format {kind} takes one RUN")
    if out == "":
        raise InputError("--out is empty; give it a path")
    path = runs[0].folder.path / _USUAL_NAMES[kind] if out is None else user_path(out)
    if Path(os.path.realpath(path)).name == "events.jsonl":
        raise InputError("--out names an event log; give it another name")
    try:
        _write(kind, runs, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; see --out") from None
    say(f"Wrote {path}")


def _write(kind: str, runs: Sequence[Run], path: Path) -> None:
    if kind == "tensorboard":
        from roost.dashboard._tensorboard import write_tensorboard

        write_tensorboard(runs[0].folder, path)
    elif kind == "perfetto":
        from roost.dashboard._perfetto import write_trace

        with path.open("wb") as file:
            write_trace(runs[0], file)
    else:
        from roost.dashboard._page import report_of

        path.write_bytes(report_of(runs))


def _listen(runs: Sequence[Run], bind: str | None) -> Dashboard:
    from roost.dashboard._server import Dashboard

    host, port = ("127.0.0.1", _USUAL_PORT) if bind is None else _parse_address(bind)
    try:
        return Dashboard(runs, host, port)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        if bind is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return Dashboard(runs, host, 0)
        raise InputError(f"cannot listen at {host}:{port}: {error}") from None


def _parse_address(bind: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", bind)
    if match is None or int(match[3]) > 65535:
        raise InputError(f"--bind takes HOST:PORT, such as 127.0.0.1:{_USUAL_PORT}, not {bind!r}")
    host = match[1] or match[2]
    return "0.0.0.0" if host == "*" else host, int(match[3])
