"""The launcher as `roost run`, `roost train` and `roost verify` use it.

launcher = Launcher(settings, deciding)
if not launcher.has_finished:
    summary = launcher.run(Program("module:function", arguments), recorded)
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from roost._common.output import relaying_pipes, say
from roost._launch.allocation import Allocation, job_for
from roost._launch.controller import Controller
from roost._launch.detach.attach import clear_if_ended
from roost._launch.endings import JobFailed, Summary
from roost._launch.lifecycle import conclude, configure_runtime, controlling
from roost._launch.plan import Plan, Program
from roost._launch.staging.code_log import CodeLog
from roost._launch.staging.fingerprints import fingerprint
from roost._launch.staging.folder_check import probe
from roost._launch.tracker import Tracker
from roost._run import records
from roost._run.events import Event
from roost._run.membership import Rerun, new_run_id
from roost._run.run_folder import FORMAT, PLAN, RunFolder
from roost._run.settings import JobSettings
from roost.dashboard._extra import require_extra

__all__ = ["JobFailed", "Launcher", "Program", "show_dry_run"]


class Launcher:
    """Opens the run folder, and changes nothing there before `run`.

    It refuses a folder that is in use, or whose run began with other values for `deciding` or for
    the settings that decide the bits.
    """

    def __init__(self, settings: JobSettings, deciding: Mapping[str, Any]) -> None:
        self.settings = settings
        self.folder = RunFolder(settings.folder_name())
        clear_if_ended(self.folder)
        self.earlier = self.folder.earlier_run({**deciding, **settings.deciding()})
        self.has_finished = self.earlier is not None and self.earlier.finished

    def run(
        self,
        program: Program,
        recorded: Mapping[str, Any],
        *,
        announcement: Sequence[str] = (),
        rerun: Rerun | None = None,
        observe: Callable[[Event], None] = lambda event: None,
    ) -> Summary:
        """Claims the folder and runs the job. Only a detached one can outlive this call.

        Args:
            recorded: further fields of the `run_started` event.
            announcement: lines to print once the folder is claimed.
            rerun: the steps to compute again, for `roost verify`.
            observe: sees each event that is logged, and may end the job by raising.
        """
        settings, folder = self.settings, self.folder
        if settings.tensorboard:
            require_extra("tensorboard")
        job = job_for(settings, folder)
        plan = self._plan(program, rerun, has_hosts=job is not None)
        probe(folder)
        code_log = None if program.code is None else CodeLog(folder, program.code)
        log = folder.claim(self.earlier)
        allocation = None if job is None else Allocation(job, settings, folder)
        # Elsewhere the trainers do not inherit this command's output.
        relay = relaying_pipes() if allocation is None else contextlib.nullcontext()
        with relay, controlling(plan, folder, log, allocation):
            given = {**asdict(settings), "out": str(folder.path), "directory": str(plan.directory)}
            log.write("run_started", format=FORMAT, run_id=plan.run_id, **given, **recorded)
            if code_log is not None:
                code_log.record(log)
            folder.store.read(plan.owner_file).touch()
            for line in announcement:
                say(line)
            if settings.detach:
                folder.store.write(PLAN, records.dumps(plan))
            configure_runtime(plan)
            hosts = None if allocation is None else allocation.acquire()
            tracker = Tracker(settings, folder, log, None, program, observe)
            scheduler = None if allocation is None else allocation.scheduler
            controller = Controller(plan, log, tracker, scheduler)
            return conclude(plan, log, controller.start(hosts))

    def _plan(self, program: Program, rerun: Rerun | None, has_hosts: bool) -> Plan:
        earlier = self.earlier
        return Plan(
            run_id=new_run_id() if earlier is None else earlier.started["run_id"],
            settings=self.settings,
            program=program,
            root=self.folder.root,
            has_trained=earlier is not None and earlier.has_trained,
            rerun=rerun,
            fingerprints=[fingerprint(path) for path in program.inputs] if has_hosts else [],
        )


def show_dry_run(settings: JobSettings) -> None:
    job = job_for(settings, RunFolder(settings.folder_name()))
    here = (
        f"Nothing is submitted. The job runs here, with --replicas {settings.replicas} and "
        f"--procs-per-replica {settings.procs_per_replica}."
    )
    print(here if job is None else job.describe().rstrip("\n"))
