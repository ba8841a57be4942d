"""`roost status`. It changes nothing."""

from __future__ import annotations

import time

from roost._common.output import say
from roost._core import ReplicaOutcome, SupervisorRole
from roost._launch.detach import first_release
from roost._launch.detach.stored import (
    REACH_SECONDS,
    describe_ending,
    find_hosts,
    load_job,
    load_plan,
    read_history,
)
from roost._launch.lifecycle import configure_runtime
from roost._launch.supervisors.fleet import Fleet
from roost._launch.supervisors.journal import read_journals
from roost._run.events import Fault, Retired
from roost._run.history import History
from roost._run.progress import State
from roost._run.run_folder import DEPLOYMENT, JOURNALS, RunFolder
from roost.actor import SupervisionError


def show_status(folder: RunFolder) -> None:
    history, has_controller = read_history(folder), folder.is_running()
    if not (has_controller or folder.has_detached_job()):
        say(describe_ending(history))
        return
    progress = history.progress
    states = {replica: state.value for replica, state in progress.states.items()}
    heading, new_faults = (
        ("Running.", 0) if has_controller else _of_detached(folder, history, states)
    )
    loss = "" if progress.last is None else f", loss {progress.last.loss:.4f}"
    age = (
        "" if history.last_step_at is None else f", {time.time() - history.last_step_at:.0f} s ago"
    )
    newest = folder.newest_checkpoint() or history.checkpoint
    saved = "none" if newest is None else f"step {newest}"
    faults = progress.faults + new_faults
    say(heading)
    say(f"Logged: step {progress.step}{loss}{age}. Faults: {faults}. Checkpoint: {saved}.")
    for replica, state in sorted(states.items()):
        say(f"replica {replica:<4} {history.hosts.get(replica, '-'):<24} {state}")
    say(f"lighthouse   {history.lighthouse_host or '-'}")


def _of_detached(folder: RunFolder, history: History, states: dict[int, str]) -> tuple[str, int]:
    """The heading, and the number of faults that the log lacks. It updates the states."""
    heading = "Detached, without a controller; see `roost attach`."
    if is_old := first_release.has_job(folder):
        entries = first_release.read_journals(folder)
    else:
        entries = read_journals(folder.store.read(JOURNALS))
        answers, lighthouse_trouble = _ask_hosts(folder)
        states |= answers or dict.fromkeys(states, "not started")
        if lighthouse_trouble is not None:
            heading = (
                "Detached, and standing still until `roost attach`, since the lighthouse's host "
                f"does not answer: {lighthouse_trouble}."
            )
    faults = 0
    for stamp, _, report in entries:
        faults += isinstance(report, Fault) and not history.has_logged(report, stamp)
        if isinstance(report, Retired) and report.how is ReplicaOutcome.FINISHED:
            states[report.replica] = State.FINISHED.value
    if State.FINISHED.value in states.values():
        heading = "Finished, without a controller; `roost attach` completes its log."
    elif is_old:
        heading = "Ended, without a controller; `roost attach` completes its log."
    if is_old and (advice := first_release.why_not_ended(folder)):
        heading = f"Detached: {advice}."
    return heading, faults


def _ask_hosts(folder: RunFolder) -> tuple[dict[int, str], str | None]:
    """The replicas' states, and why the lighthouse's host cannot be reached."""
    if not folder.store.list(DEPLOYMENT) or (job := load_job(folder)) is None:
        return {}, None
    configure_runtime(plan := load_plan(folder))
    _, absent = find_hosts(job, fleet := Fleet.from_records(plan), must_answer=False)
    states = {replica: retired.how.name.lower() for replica, retired in fleet.retired.items()}
    states |= dict.fromkeys(fleet.policy.queued_replicas(), State.WAITING.value)
    answers = {}
    for supervisor, each in fleet.with_role(SupervisorRole.REPLICA):
        assert each.replica is not None
        if each.host in absent:
            states[each.replica] = f"no answer: {absent[each.host]}"
        else:
            answers[each.replica] = fleet.child(supervisor).actor.status.call_one()
    deadline = time.monotonic() + REACH_SECONDS
    for replica, answer in answers.items():
        try:
            states[replica] = answer.get(max(deadline - time.monotonic(), 0))
        except (TimeoutError, SupervisionError) as error:
            states[replica] = "no answer" if isinstance(error, TimeoutError) else "ended"
    lighthouses = fleet.with_role(SupervisorRole.LIGHTHOUSE)
    return states, next((absent.get(each.host) for _, each in lighthouses), None)
