"""What every controller does around its job, whether it has started that or attached to it."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace

from roost._common.output import ignore_failed_writes, say
from roost._common.stderr import warn
from roost._launch.allocation import Allocation
from roost._launch.endings import Detached, Interrupted, JobFailed, Summary, result_missing
from roost._launch.plan import Plan
from roost._launch.staging.code_log import record_additions
from roost._launch.time_limit import stopping_before_time_limit
from roost._run.event_log import EventLog
from roost._run.run_folder import DEPLOYMENT, RunFolder
from roost._run.snapshot import remove_copies
from roost.actor._shutdown import shut_down
from roost.config import configure


def configure_runtime(plan: Plan) -> None:
    settings = plan.settings
    # Otherwise trainers write to the terminal themselves, or to logs.
    forwards = not (settings.is_local or settings.detach or plan.program.quiet)
    configure(enable_log_forwarding=forwards, host_silence_timeout=f"{settings.host_timeout:f}s")


@contextlib.contextmanager
def controlling(
    plan: Plan, folder: RunFolder, log: EventLog, allocation: Allocation | None
) -> Iterator[None]:
    """However its block ends, this logs that, and ends the job unless that is to go on."""
    goes_on = attaches_again = False
    ignore_failed_writes()
    try:
        with _feeding_tensorboard(plan), stopping_before_time_limit(plan):
            yield
    except BaseException as error:
        # Only a decision ends a detached job that has begun, and no accident of its controller.
        is_decision = isinstance(error, JobFailed | Interrupted)
        goes_on = bool(folder.store.list(DEPLOYMENT)) and not is_decision
        cause = str(error) if isinstance(error, Exception) else "interrupted"
        record_additions(log, folder, plan.program.code)
        log.write("detached" if goes_on else "run_stopped", cause=cause)
        attaches_again = isinstance(error, Detached) and error.signal is None
        if goes_on:
            name = shlex.quote(str(folder.path))
            advice = f"`roost attach {name}` follows it, and `roost stop {name}` ends it"
            warn(f"the job goes on without this command; {advice}")
        raise
    finally:
        if allocation is not None:
            allocation.scheduler.stop()
        shut_down()
        if not goes_on:
            if allocation is not None:
                allocation.release()
            folder.tidy()
        log.close()
        if attaches_again:  # As a new process, to which no host is lost for good.
            sys.stdout.flush()
            os.execv(sys.executable, [sys.executable, "-m", "roost", "attach", str(folder.root)])


def conclude(plan: Plan, log: EventLog, summary: Summary) -> Summary:
    record_additions(log, plan.folder, plan.program.code)
    return log_finish(plan.folder, log, summary, plan.program.saves_model)


def log_finish(folder: RunFolder, log: EventLog, summary: Summary, saves_model: bool) -> Summary:
    """Raises JobFailed if the model is missing. Otherwise the summary gets its hash."""
    try:
        summary = replace(summary, weights_sha256=folder.weights_sha256() if saves_model else None)
    except OSError as error:
        raise result_missing(error, folder.path) from None
    remove_copies(folder.from_hosts)
    if folder.from_hosts.exists():
        say(f"What the script saved beside itself on other hosts is in {folder.from_hosts}")
    fields = asdict(summary)
    if not saves_model:
        del fields["weights_sha256"]
    log.write("run_finished", **fields)
    return summary


def _feeding_tensorboard(plan: Plan) -> contextlib.AbstractContextManager[None]:
    if not plan.settings.tensorboard:
        return contextlib.nullcontext()
    try:
        from roost.dashboard._tensorboard import following
    except ImportError as error:  # A later controller's machine may lack it.
        say(f"warning: nothing is written for TensorBoard: {error}")
        return contextlib.nullcontext()
    return following(plan.folder)
