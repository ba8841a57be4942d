"""A job's life in one controller: from claiming the run folder to giving the hosts back."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from roost._common.output import ignore_failed_writes, relaying_pipes, say
from roost._common.printable import printable
from roost._common.private_files import save_pickle
from roost._launch.allocation import Tenancy, job_for
from roost._launch.controller import Controller, Summary, result_missing
from roost._launch.endings import Detached, Interrupted, JobFailed
from roost._launch.plan import Plan, Program
from roost._launch.staging.code_log import CodeLog, record_additions
from roost._launch.staging.folder_check import probe
from roost._launch.time_limit import heeding_the_time_limit
from roost._run.events import Event
from roost._run.membership import Checkpoints, Directions, Rerun, new_run_id
from roost._run.run_folder import FORMAT, Earlier, EventLog, RunFolder
from roost._run.settings import JobSettings
from roost._run.snapshot import remove_copies
from roost.actor._shutdown import shut_down
from roost.config import configure
from roost.dashboard._extra import require_extra

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Launch:
    """What a controller needs, the first one or a later one."""

    plan: Plan
    total_steps: int | None
    results: Callable[[], Results]

    def configure_runtime(self) -> None:
        settings, program = self.plan.settings, self.plan.program
        # Otherwise trainers write to the terminal themselves, or to logs.
        forwards = not (settings.is_local or settings.detach or program.quiet)
        configure(
            enable_log_forwarding=forwards, host_silence_timeout=f"{settings.host_timeout:f}s"
        )

    def conclude(self, log: EventLog, summary: Summary) -> Results:
        folder = self.plan.folder
        try:
            results = self.results()
        except OSError as error:
            raise result_missing(error) from None
        remove_copies(folder.from_hosts)
        if folder.from_hosts.exists():
            say(f"What the script saved beside itself on other hosts is in {folder.from_hosts}")
        record_additions(log, folder, self.plan.program.code)
        log.write("run_finished", **asdict(summary), **results)
        return results


def run_job(
    settings: JobSettings,
    program: Program,
    folder: RunFolder,
    earlier: Earlier | None,
    *,
    recorded: Mapping[str, Any],
    total_steps: int | None = None,
    prepare: Callable[[], None] = lambda: None,
    results: Callable[[], Results] = dict,
    rerun: Rerun | None = None,
    observe: Callable[[Event], None] = lambda event: None,
) -> tuple[Summary, Results]:
    """Claims the folder and runs the job. Only a detached one can outlive this call.

    `prepare` runs once the folder is claimed. `recorded` and `results` go into the log's first and
    last events. `observe` sees what is logged, and may end the job by raising.
    """
    if settings.tensorboard:
        require_extra("tensorboard")
    job = job_for(settings, folder)
    run_id = new_run_id() if earlier is None else earlier.started["run_id"]
    directions = Directions(
        settings.batch,
        settings.method(),
        Checkpoints(
            folder.checkpoints,
            settings.checkpoint_every,
            settings.keep_checkpoints,
            settings.any_platform,
        ),
        earlier is not None and earlier.has_trained,
        settings.hash_every,
        rerun,
        mark := folder.work / f"mark-{new_run_id()}",
    )
    launch = Launch(
        Plan(run_id, settings, program, directions, folder, Path.cwd()), total_steps, results
    )
    probe(folder)
    code_log = None if program.code is None else CodeLog(folder, program.code)
    log = folder.claim(earlier)
    tenancy = None if job is None else Tenancy(job, settings, folder)
    # Elsewhere the trainers do not inherit this command's output.
    relay = relaying_pipes() if tenancy is None else contextlib.nullcontext()
    with relay, in_charge(launch, log, tenancy):
        resolved = {**asdict(settings), "out": str(folder.path), "directory": str(Path.cwd())}
        log.write("run_started", format=FORMAT, run_id=run_id, **resolved, **recorded)
        if code_log is not None:
            code_log.record(log)
        mark.touch()
        prepare()
        if settings.detach:
            save_pickle(folder.launch_file, launch)
        launch.configure_runtime()
        hosts = None if tenancy is None else tenancy.acquire()
        controller = Controller(launch.plan, log, total_steps, tenancy, observe)
        summary = controller.start(hosts)
        return summary, launch.conclude(log, summary)


def _feeding_tensorboard(plan: Plan) -> contextlib.AbstractContextManager[None]:
    if not plan.settings.tensorboard:
        return contextlib.nullcontext()
    try:
        from roost.dashboard._tensorboard import following
    except ImportError as error:  # A later controller's machine may lack it.
        say(f"warning: nothing is written for TensorBoard: {error}")
        return contextlib.nullcontext()
    return following(plan.folder)


@contextlib.contextmanager
def in_charge(launch: Launch, log: EventLog, tenancy: Tenancy | None) -> Iterator[None]:
    """However its block ends, this logs that, and ends the job unless that is to go on."""
    folder, goes_on, comes_back = launch.plan.folder, False, False
    ignore_failed_writes()
    try:
        with _feeding_tensorboard(launch.plan), heeding_the_time_limit(launch.plan):
            yield
    except BaseException as error:
        # Only a decision ends a detached job that has begun, and no accident of its controller.
        is_decision = isinstance(error, JobFailed | Interrupted)
        goes_on = folder.deployment_file.exists() and not is_decision
        cause = str(error) if isinstance(error, Exception) else "interrupted"
        record_additions(log, folder, launch.plan.program.code)
        log.write("detached" if goes_on else "run_stopped", cause=cause)
        comes_back = isinstance(error, Detached) and error.signal is None
        if goes_on:
            name = printable(shlex.quote(str(folder.path)))
            advice = f"`roost attach {name}` follows it, and `roost stop {name}` ends it"
            print(f"roost: the job goes on without this command; {advice}", file=sys.stderr)
        raise
    finally:
        if tenancy is not None:
            tenancy.scout.stop()
        shut_down()
        if not goes_on:
            if tenancy is not None:
                tenancy.release()
            folder.tidy()
        log.close()
        if comes_back:  # As a new process, to which no host is lost for good.
            sys.stdout.flush()
            os.execv(sys.executable, [sys.executable, "-m", "roost", "attach", str(folder.root)])
