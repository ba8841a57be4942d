"""The commands, and how their errors are shown."""

from __future__ import annotations

import importlib.util
import io
import signal
import sys
from typing import Any, NoReturn

import click

from roost import RoostError
from roost._compat import execute
from roost._launch.controller import JobFailed
from roost._launch.display import printable
from roost._launch.options import InputError
from roost._launch.script import run_script
from roost._launch.settings import JobSettings
from roost.cli._flags import flags_for, settings_from
from roost.train._settings import TrainSettings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="roost", prog_name="roost")
def commands() -> None:
    """Train through crashes, and end with the same weights as without them."""


@commands.command(
    params=flags_for(TrainSettings, JobSettings), context_settings={"allow_extra_args": True}
)
def train(**values: Any) -> None:
    """Train a Llama on text. It needs no flag, no network and no GPU."""
    if extra := click.get_current_context().args:
        raise InputError(f"{extra[0]!r} follows no flag; for several files, repeat --data")
    settings, job = settings_from(TrainSettings, values), settings_from(JobSettings, values)
    _require("torch", "transformers", "numpy")
    from roost.train._command import run_training

    run_training(settings, job)


@commands.command(
    params=flags_for(JobSettings), context_settings={"allow_interspersed_args": False}
)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], **values: Any) -> None:
    """Run a script that uses roost.ft on several replicas, and restart those that fail."""
    job = settings_from(JobSettings, values)
    _require("torch")
    run_script(job, script, arguments)


@commands.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def compat(command: tuple[str, ...]) -> None:
    """Run a command in which `import monarch` gives Roost: roost compat -- python program.py"""
    try:
        execute(command)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None


def _require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{package} is missing; install Roost with its [train] extra")


def _exit(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Also where a shell has started this in the background, with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(commands.main(sys.argv[1:] or ["--help"], "roost", standalone_mode=False) or 0)
    except click.ClickException as error:
        _exit("roost: " + " ".join(error.format_message().split()), 2)
    except InputError as error:
        _exit("roost: " + str(error).replace("\n", "\\n"), 2)
    except JobFailed as error:
        _exit(str(error), 1)
    except (RoostError, OSError) as error:
        _exit(f"roost: {error}", 1)
    except (KeyboardInterrupt, click.Abort):
        _exit("roost: interrupted", 130)
