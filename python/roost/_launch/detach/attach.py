"""`roost attach`, `roost stop` and `roost add`: they steer a job from another shell."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable

from roost._common.errors import InputError
from roost._common.output import say
from roost._launch.allocation import Allocation
from roost._launch.controller import Controller
from roost._launch.detach import first_release
from roost._launch.detach.stored import (
    describe_ending,
    find_hosts,
    load_job,
    load_plan,
    read_history,
)
from roost._launch.endings import Interrupted, JobFailed, Summary
from roost._launch.lifecycle import conclude, configure_runtime, controlling
from roost._launch.supervisors.fleet import Fleet
from roost._launch.tracker import Tracker
from roost._run.run_folder import DEPLOYMENT, RunFolder
from roost.job import JobError

_POLL_SECONDS = 0.02
_WAIT_FOR_ANSWER_SECONDS = 30
_WAIT_FOR_END_SECONDS = 3600


def add_replicas(folder: RunFolder, count: int) -> None:
    _ask(folder, "add", count)
    say(f"Replicas added: {count}. Each joins once a host has room for it, and it has healed.")


def stop(folder: RunFolder) -> None:
    if folder.is_running():
        _ask(folder, "stop")
        if not _wait_until(lambda: not folder.is_running(), _WAIT_FOR_END_SECONDS):
            raise JobFailed(f"The job in {folder.path} was asked to stop, and has yet to.")
    if folder.has_detached_job():
        with contextlib.suppress(Interrupted, JobFailed):  # The log has it, and that is shown.
            attach(folder, to_stop=True)
    say(describe_ending(read_history(folder)))


def attach(folder: RunFolder, to_stop: bool = False) -> None:
    history = read_history(folder)
    if folder.is_running(wait=True):
        raise InputError(f"the job in {folder.path} has a controller; `roost status` shows it")
    if not folder.has_detached_job():
        if history.ending is None or history.ending["event"] != "run_finished":
            raise InputError(f"{folder.path} has no detached job; its own command resumes it")
        say(describe_ending(history))
        return
    is_old = first_release.has_job(folder)
    summary = first_release.complete_log(folder) if is_old else _control(folder, to_stop)
    weights = f"weights_sha256: {summary.weights_sha256}\n" if summary.weights_sha256 else ""
    say(f"{summary}\n{weights}Run folder: {folder.path}")


def _control(folder: RunFolder, to_stop: bool) -> Summary:
    log = folder.take_over()
    history, plan, job = read_history(folder), load_plan(folder), load_job(folder)
    configure_runtime(plan)
    allocation = None if job is None else Allocation(job, plan.settings, folder)
    found = None
    if job is not None and folder.store.list(DEPLOYMENT):
        found = find_hosts(job, Fleet.from_records(plan), must_answer=not to_stop)
    with controlling(plan, folder, log, allocation):
        if to_stop:
            folder.request("stop")
        if allocation is None:
            raise JobFailed("The job stopped: its controller died before it had asked for hosts.")
        hosts = allocation.acquire() if found is None else None  # It was still in the queue.
        tracker = Tracker(plan.settings, folder, log, history, plan.program)
        controller = Controller(plan, log, tracker, allocation.scheduler)
        summary = controller.start(hosts) if found is None else controller.attach(*found)
        return conclude(plan, log, summary)


def clear_if_ended(folder: RunFolder) -> None:
    """Before a launch: completes the log of a detached job whose hosts are known to be gone."""
    if not folder.has_detached_job() or folder.is_running(wait=True):
        return
    if first_release.has_job(folder):
        with contextlib.suppress(JobFailed):  # It has stopped, and is about to be resumed.
            first_release.complete_log(folder)
        return
    if (job := load_job(folder)) is not None:
        with contextlib.suppress(JobError):  # That says that it has ended.
            with contextlib.suppress(ConnectionError):
                job._list_hosts(read_only=True)
            return
    # In another process, since one has a runtime only once.
    subprocess.run([sys.executable, "-m", "roost", "stop", str(folder.root)], check=False)


def _ask(folder: RunFolder, verb: str, count: int = 1) -> None:
    if not (folder.is_running() and folder.work.is_dir()):
        advice = "; `roost attach` gives it one" if folder.has_detached_job() else ""
        raise InputError(f"no job is running in {folder.path} with a controller{advice}")
    request = folder.request(verb, count)
    _wait_until(lambda: not (request.exists() and folder.is_running()), _WAIT_FOR_ANSWER_SECONDS)
    if verb != "stop" and (request.exists() or not folder.is_running()):
        request.unlink(missing_ok=True)
        raise InputError(f"the job in {folder.path} has ended, or does not answer")


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return holds
