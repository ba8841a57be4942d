"""The commands, and how their errors are shown."""

from __future__ import annotations

import io
import signal
import sys
from dataclasses import asdict
from typing import Any, NoReturn

import click

from roost import RoostError
from roost._common.errors import InputError, require
from roost._common.options import Number, user_path
from roost._common.output import ignore_failed_writes, say
from roost._common.printable import printable
from roost._common.stderr import warn
from roost._compat import execute
from roost._launch.detach import attach as steering
from roost._launch.detach.status import show_status
from roost._launch.endings import Detached, Interrupted, JobFailed
from roost._launch.launcher import Launcher, show_dry_run
from roost._launch.script import Script
from roost._launch.signals import take_hangup_for_sigterm
from roost._launch.staging.code_log import CodeLog
from roost._launch.torchrun import replicas_for
from roost._launch.verify import verification_of
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost.cli._doctor import doctor
from roost.cli._flags import flags_for, settings_from
from roost.cli._host import host
from roost.cli._lighthouse import lighthouse
from roost.cli._watching import dashboard, report
from roost.train._settings import TrainSettings

# Unlike --out or --threads, these are unlikely to be a script's own.
_NOT_FOR_SCRIPTS = {"--replicas", "--procs-per-replica", "--nproc-per-node", "--nnodes", "--inject"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="roost", prog_name="roost")
def commands() -> None:
    """Train through crashes, and end with the same weights as without them."""


@commands.command(
    params=flags_for(TrainSettings, JobSettings), context_settings={"allow_extra_args": True}
)
def train(**values: Any) -> None:
    """Train a language model on text. It needs no flag, no network and no GPU."""
    if extra := click.get_current_context().args:
        raise InputError(f"{extra[0]!r} follows no flag; for several files, repeat --data")
    settings, job = settings_from(TrainSettings, values), settings_from(JobSettings, values)
    require("torch", "transformers", "numpy")
    from roost.train._command import plan_training, run_training

    return (plan_training if job.dry_run else run_training)(settings, job)


@commands.command(
    params=flags_for(JobSettings), context_settings={"allow_interspersed_args": False}
)
@click.option("--nnodes", metavar="[MIN:]N", help="As torchrun's: a replica for each node.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as for python -m.")
@click.option("--standalone", is_flag=True, hidden=True, expose_value=False)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str, arguments: tuple[str, ...], module: bool, nnodes: str | None, **values: Any
) -> None:
    """Run a roost.ft or TorchFT script on several replicas, and restart those that fail.

    Roost's flags go before SCRIPT. All that follows it goes to the script.
    """
    for flag in _NOT_FOR_SCRIPTS.intersection(each.partition("=")[0] for each in arguments):
        warn(f"{flag} goes to the script, since it comes after that; Roost's own flags go before")
    if nnodes is not None:
        for name, count in replicas_for(nnodes).items():
            source = click.get_current_context().get_parameter_source(name)
            if source is click.core.ParameterSource.COMMANDLINE and values[name] != count:
                raise InputError(f"--nnodes {nnodes} contradicts --{name.replace('_', '-')}")
            values[name] = count
    job = settings_from(JobSettings, values)
    given = Script(script if module else str(user_path(script)), module, arguments)
    if job.dry_run:
        given.check_exists()
        return show_dry_run(job)
    require("torch")
    return _run_script(job, given)


def _run_script(settings: JobSettings, script: Script) -> None:
    program, launcher = script.program(), Launcher(settings, asdict(script))
    if launcher.has_finished:
        outcome = (
            "This run has finished already, and an edit to its script changes nothing. To train "
            "on, see docs/training/checkpoints.md."
        )
    else:
        outcome = str(launcher.run(program, asdict(script)))
    say(f"{outcome}\nRun folder: {launcher.folder.path}")


@commands.command()
@click.argument("folder", metavar="RUN")
@click.option("--replicas", type=Number(int, 1, 1024), default=1, help="How many.  [default: 1]")
def add(folder: str, replicas: int) -> None:
    """Add replicas to the job that is running in a run folder."""
    steering.add_replicas(RunFolder(folder), replicas)


@commands.command()
@click.argument("folder", metavar="RUN")
def status(folder: str) -> None:
    """Show how the job in a run folder is doing."""
    show_status(RunFolder(folder))


@commands.command()
@click.argument("folder", metavar="RUN")
@click.option("--if-needed", is_flag=True, help="Do nothing if the job has a controller.")
def attach(folder: str, if_needed: bool) -> None:
    """Become the controller of a detached job, and complete its event log."""
    if not (if_needed and RunFolder(folder).is_running(wait=True)):
        steering.attach(RunFolder(folder))


@commands.command()
@click.argument("folder", metavar="RUN")
def stop(folder: str) -> None:
    """End a job at the end of a step, with a checkpoint, and give its hosts back."""
    steering.stop(RunFolder(folder))


@commands.command()
@click.argument("folder", metavar="RUN")
def verify(folder: str) -> None:
    """Compute a run again on one replica, from its event log, and compare the bits."""
    require("torch")
    with verification_of(folder) as verification:
        if "script" in verification.started:
            program = verification.recorded(Script).program(quiet=True)
            if program.code and (code := CodeLog(verification.original, program.code)).changed:
                say(
                    f"verifying with code that has changed since the run: {code.describe_changes()}"
                )
            verification.run(program)
        else:
            require("transformers", "numpy")
            from roost.train._command import verify_training

            verify_training(verification, verification.recorded(TrainSettings))


commands.add_command(dashboard)
commands.add_command(doctor)
commands.add_command(host)
commands.add_command(lighthouse)
commands.add_command(report)


@commands.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def compat(command: tuple[str, ...]) -> None:
    """Run a command in which `monarch` and `torchft` are Roost: roost compat -- python x.py"""
    try:
        execute(command)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None


def _exit(message: str, status: int) -> NoReturn:
    ignore_failed_writes()
    print(printable(message), file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Also where a shell has started this in the background, with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    take_hangup_for_sigterm()
    try:
        sys.exit(commands.main(sys.argv[1:] or ["--help"], "roost", standalone_mode=False) or 0)
    except click.ClickException as error:
        flag = getattr(error, "option_name", "").replace("_", "-")
        if flag.startswith(("--rdzv-", "--master-", "--node-rank")):
            _exit(f"roost: drop {flag}; one `roost run` starts all replicas and makes them meet", 2)
        if flag in ("--partition", "--account", "--time", "--gres", "--qos", "--constraint"):
            _exit(f"roost: give SLURM's flags as --sbatch={flag}=VALUE", 2)
        if sys.argv[1:2] == ["resume"]:
            _exit("roost: to resume a run, repeat its command with the same --out", 2)
        if flag == "--token-file" and isinstance(error, click.NoSuchOption):
            _exit("roost: name the token's file with the variable ROOST_TOKEN_FILE", 2)
        _exit("roost: " + " ".join(error.format_message().split()), 2)
    except InputError as error:
        _exit("roost: " + str(error).replace("\n", "\\n"), 2)
    except JobFailed as error:
        _exit(str(error), 1)
    except Detached as error:
        sys.exit(128 + (error.signal or 0))
    except Interrupted as error:
        _exit(f"roost: {error}", 128 + error.signal)
    except (RoostError, OSError) as error:
        _exit(f"roost: {error}", 1)
    except (KeyboardInterrupt, click.Abort):
        _exit("roost: interrupted", 130)
