"""`roost attach`, `status`, `stop` and `add`: a job, from another shell."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from roost._common.options import InputError
from roost._common.output import say
from roost._common.private_files import load_pickle
from roost._launch.allocation import Tenancy
from roost._launch.controller import Controller
from roost._launch.detach.journal import read_journals
from roost._launch.endings import Interrupted, JobFailed
from roost._launch.launch import Launch, in_charge
from roost._launch.scheduler_thread import reach_all
from roost._launch.supervisors.deployment import Deployment
from roost._run.events import Fault, Retired
from roost._run.history import Recollection
from roost._run.progress import State
from roost._run.run_folder import RunFolder, checkpoint_steps
from roost.actor import SupervisionError
from roost.actor._workers import Host
from roost.job._hosts import HostsJob, JobError

_POLL_SECONDS = 0.02
_WAIT_FOR_ANSWER_SECONDS = 30
_WAIT_FOR_END_SECONDS = 3600
_REACH_SECONDS = 5


def add_replicas(folder: RunFolder, count: int) -> None:
    _ask(folder, "add", count)
    say(f"Replicas added: {count}. Each joins once a host has room for it, and it has healed.")


def stop(folder: RunFolder) -> None:
    if folder.is_running():
        _ask(folder, "stop")
        if not _wait_until(lambda: not folder.is_running(), _WAIT_FOR_END_SECONDS):
            raise JobFailed(f"The job in {folder.path} was asked to stop, and has yet to.")
    if folder.launch_file.exists():
        with contextlib.suppress(Interrupted, JobFailed):  # The log has it, and that is shown.
            attach(folder, to_stop=True)
    say(_describe_ending(_recollect(folder)))


def attach(folder: RunFolder, to_stop: bool = False) -> None:
    past = _recollect(folder)
    if folder.is_running(wait=True):
        raise InputError(f"the job in {folder.path} has a controller; `roost status` shows it")
    if not folder.launch_file.exists():
        if past.ending is not None and past.ending["event"] == "run_finished":
            say(_describe_ending(past))
            return
        raise InputError(f"{folder.path} has no detached job; its own command resumes it")
    log = folder.take_over()
    past, launch = _recollect(folder), _load_launch(folder)
    launch.configure_runtime()
    job: HostsJob | None = load_pickle(folder.job_file) if folder.job_file.exists() else None
    tenancy = None if job is None else Tenancy(job, launch.plan.settings, folder)
    found = None
    if job is not None and folder.deployment_file.exists():
        found = _find_hosts(job, load_pickle(folder.deployment_file), must_answer=not to_stop)
    with in_charge(launch, log, tenancy):
        if to_stop:
            folder.request("stop")
        if tenancy is None:
            raise JobFailed("The job stopped: its controller died before it had asked for hosts.")
        hosts = tenancy.acquire() if found is None else None  # It was still in the queue.
        controller = Controller(launch.plan, log, launch.total_steps, tenancy, past=past)
        summary = controller.start(hosts) if found is None else controller.adopt(*found)
        results = launch.conclude(log, summary)
    lines = [str(summary), *(f"{name}: {value}" for name, value in results.items())]
    say("\n".join([*lines, f"Run folder: {folder.path}"]))


def show_status(folder: RunFolder) -> None:
    past, has_controller = _recollect(folder), folder.is_running()
    is_detached = not has_controller and folder.launch_file.exists()
    if not (has_controller or is_detached):
        say(_describe_ending(past))
        return
    progress = past.progress
    states = {replica: state.value for replica, state in progress.states.items()}
    faults, heading = progress.faults, "Running."
    if is_detached:
        states = _ask_replicas(folder) or dict.fromkeys(states, "not started")
        for stamp, _, message in read_journals(folder.journals):
            faults += isinstance(message, Fault) and not past.has_logged(message, stamp)
            if isinstance(message, Retired) and message.how == "finished":
                states[message.replica] = message.how
        heading = "Detached, without a controller; see `roost attach`."
        if "finished" in states.values():
            heading = "Finished, without a controller; `roost attach` completes its log."
    loss = "" if progress.last is None else f", loss {progress.last.loss:.4f}"
    age = "" if past.last_step_at is None else f", {time.time() - past.last_step_at:.0f} s ago"
    newest = next(iter(checkpoint_steps(folder.checkpoints)), past.checkpoint)
    saved = "none" if newest is None else f"step {newest}"
    say(heading)
    say(f"Logged: step {progress.step}{loss}{age}. Faults: {faults}. Checkpoint: {saved}.")
    for replica, state in states.items():
        say(f"replica {replica:<4} {past.hosts.get(replica, '-'):<24} {state}")
    say(f"lighthouse   {past.lighthouse_host or '-'}")


def clear_if_dead(folder: RunFolder) -> None:
    """Before a launch: completes the log of a detached job whose hosts are known to be gone."""
    if not folder.launch_file.exists() or folder.is_running(wait=True):
        return
    if folder.job_file.exists():
        try:
            load_pickle(folder.job_file)._roll()
        except JobError:
            pass
        except ConnectionError:
            return
        else:
            return
    # In another process, since one has a runtime only once.
    subprocess.run([sys.executable, "-m", "roost", "stop", str(folder.root)], check=False)


def _recollect(folder: RunFolder) -> Recollection:
    if (past := Recollection.of(folder.read_events())) is None:
        raise InputError(f"{folder.path} is not a run folder")
    return past


def _describe_ending(past: Recollection) -> str:
    step, ending = past.progress.step, past.ending or {}
    if ending.get("event") == "run_finished":
        return f"Finished after {step} steps."
    cause = ending.get("cause", "its controller has died, and the job with it")
    return f"Stopped at step {step}: {cause}"


def _load_launch(folder: RunFolder) -> Launch:
    try:
        launch: Launch = load_pickle(folder.launch_file)
    except ValueError as error:
        raise InputError(str(error)) from None
    root: Path = launch.plan.folder.root
    if not (root.exists() and root.samefile(folder.root)):
        raise InputError(f"the job knows its folder as {root}; make it appear there")
    return launch


def _find_hosts(
    job: HostsJob, deployment: Deployment, must_answer: bool
) -> tuple[list[Host], dict[str, str]]:
    """The job's hosts, and by address why some of them cannot be used."""
    known = {address: outpost.host for address, outpost in deployment.outposts.items()}
    reason, listed = "", known
    try:
        roll = job._roll()
        reason, listed = roll.reason, {host.address: host for host in roll.hosts if host}
    except JobError as error:
        reason, listed = str(error), {}
    except ConnectionError:
        pass
    absent = dict.fromkeys(known.keys() - listed.keys(), reason or "its scheduler no longer has it")
    present = [listed[address] for address in known if address in listed]
    troubles = reach_all(job, present, _REACH_SECONDS) if present else {}
    causes = {host.address: trouble for host, trouble in troubles.items() if trouble is not None}
    if must_answer and present and len(causes) == len(present):
        raise JobFailed(
            f"No host of the job answers: {next(iter(causes.values()))}.\n"
            "It may be going on. Attach again later, or give it up with `roost stop`."
        )
    return list(known.values()), absent | causes


def _ask_replicas(folder: RunFolder) -> dict[int, str]:
    if not folder.deployment_file.exists():
        return {}
    _load_launch(folder).configure_runtime()
    deployment: Deployment = load_pickle(folder.deployment_file)
    _, absent = _find_hosts(load_pickle(folder.job_file), deployment, must_answer=False)
    states: dict[int, str] = {
        replica: retired.how for replica, retired in deployment.retired.items()
    }
    states |= dict.fromkeys(deployment.placement.waiting, State.WAITING.value)
    answers = {}
    for replica, child in deployment.replicas.items():
        if (cause := absent.get(deployment.placement.homes[replica][0])) is None:
            answers[replica] = child.actor.describe.call_one()
        else:
            states[replica] = f"no answer: {cause}"
    deadline = time.monotonic() + _REACH_SECONDS
    for replica, answer in answers.items():
        try:
            states[replica] = answer.get(max(deadline - time.monotonic(), 0))
        except (TimeoutError, SupervisionError) as error:
            states[replica] = "no answer" if isinstance(error, TimeoutError) else "ended"
    return dict(sorted(states.items()))


def _ask(folder: RunFolder, verb: str, count: int = 1) -> None:
    if not (folder.is_running() and folder.work.is_dir()):
        advice = "; `roost attach` gives it one" if folder.launch_file.exists() else ""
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
