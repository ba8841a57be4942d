"""Reads what a detached job keeps in its run folder, and finds its hosts again."""

from __future__ import annotations

from typing import cast

from roost._common.errors import InputError
from roost._common.private_files import check_own
from roost._launch.endings import JobFailed
from roost._launch.plan import Plan
from roost._launch.scheduler_thread import reach_all
from roost._launch.supervisors.fleet import Fleet
from roost._run import records
from roost._run.history import History
from roost._run.run_folder import PLAN, SCHEDULER_JOB, RunFolder
from roost.actor._workers import Host
from roost.job import JobError, job_load
from roost.job._hosts import HostsJob

REACH_SECONDS = 5


def read_history(folder: RunFolder) -> History:
    if (history := History.of(folder.read_events())) is None:
        raise InputError(f"{folder.path} is not a run folder")
    return history


def describe_ending(history: History) -> str:
    step, ending = history.progress.step, history.ending or {}
    if ending.get("event") == "run_finished":
        return f"Finished after {step} steps."
    cause = ending.get("cause", "its controller has died, and the job with it")
    return f"Stopped at step {step}: {cause}"


def load_plan(folder: RunFolder) -> Plan:
    path = folder.store.read(PLAN)
    check_own(path, path.stat())  # It names the code to run.
    try:
        plan: Plan = records.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(
            f"cannot read {path}: {error}. Use the version that began the job"
        ) from None
    if not (plan.root.exists() and plan.root.samefile(folder.root)):
        raise InputError(f"the job knows its folder as {plan.root}; make it appear there")
    return plan


def load_job(folder: RunFolder) -> HostsJob | None:
    """The scheduler's, in the format of `job.dump`. None if it has not been asked for yet."""
    path = folder.store.read(SCHEDULER_JOB)
    try:
        return cast(HostsJob, job_load(path)) if path.exists() else None
    except ValueError as error:
        raise InputError(str(error)) from None


def find_hosts(job: HostsJob, fleet: Fleet, must_answer: bool) -> tuple[list[Host], dict[str, str]]:
    """The job's hosts, and by address why some of them cannot be used."""
    known = {each.host: fleet.hosts[each.host] for each in fleet.policy.supervisors().values()}
    reason, listed = "", known
    try:
        polled = job._list_hosts(read_only=True)
        reason, listed = polled.reason, {host.address: host for host in polled.hosts if host}
    except JobError as error:
        reason, listed = str(error), {}
    except ConnectionError:
        pass
    absent = dict.fromkeys(known.keys() - listed.keys(), reason or "its scheduler no longer has it")
    present = [listed[address] for address in known if address in listed]
    troubles = reach_all(job, present, REACH_SECONDS) if present else {}
    causes = {host.address: trouble for host, trouble in troubles.items() if trouble is not None}
    if must_answer and present and len(causes) == len(present):
        raise JobFailed(
            f"No host of the job answers: {next(iter(causes.values()))}.\n"
            "It may be going on. Attach again later, or give it up with `roost stop`."
        )
    return list(known.values()), absent | causes
