"""The top of a job's supervision tree, in the controller. It drives the JobPolicy.

Each endpoint turns what has happened into calls of the policy, and `_act` carries out its answer.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from roost._core import Cause, JobPolicy, ReplicaOutcome, SupervisorRole
from roost._launch import reports
from roost._launch.plan import Plan
from roost._launch.reports import Entry, Stamped, ToController
from roost._launch.site import HostInfo
from roost._launch.supervisors.base import (
    ControllerActors,
    ReportTaker,
    cause_of_failure,
    fails_the_actor,
    repeat,
)
from roost._launch.supervisors.child import start_trainers_template
from roost._launch.supervisors.fleet import Fleet, Prepared
from roost._launch.supervisors.host import CLEANUP_SECONDS
from roost._launch.supervisors.journal import read_journals
from roost._launch.supervisors.step_reports import Logged
from roost._run import events
from roost._run.drills import Drill
from roost._run.history import ALREADY_LOGGED
from roost._run.remote_store import StoreServer
from roost._run.run_folder import JOURNALS
from roost.actor import Future, MeshFailure, Port, SupervisionError, endpoint, this_proc
from roost.actor._runtime import process
from roost.actor._workers import Host

COPY_SECONDS = 3600
_LEAST_ATTACH_SECONDS = 30
_RECEIPT_SECONDS = 10
_KILL_SECONDS = 2
_STORE_SERVERS = ("files", "views")
_ROLES: dict[SupervisorRole, Literal["host", "lighthouse", "supervisor"]] = {
    SupervisorRole.HOST: "host",
    SupervisorRole.LIGHTHOUSE: "lighthouse",
    SupervisorRole.REPLICA: "supervisor",
}
_STEPS = events.Committed | events.Measured
# These are true, as are steps, whoever reports them, also a supervisor that has been replaced.
_FACTS = events.Weighed | events.Checkpointed | events.CheckpointTrouble | events.Resumed


class JobSupervisor(ReportTaker):
    def __init__(self, plan: Plan, controller: Port[Stamped], is_attaching: bool) -> None:
        self._plan, self._controller = plan, controller
        self._fleet = Fleet.from_records(plan) if is_attaching else Fleet(plan)
        self._policy = self._fleet.policy
        self._stamps: dict[int, float] = {}  # Of each supervisor's last report.
        self._logged = Logged()
        self._ticks = 0
        self._is_finished = False

    @endpoint
    def start(self, own_mesh: JobSupervisor, hosts: Sequence[Host] | None) -> None:
        """Without hosts, the job runs on the controller's own machine."""
        self._take_charge(own_mesh)
        if hosts is None:
            address, name = process().core.host, socket.gethostname()
            info = HostInfo(name, self._plan.root, gpus=self._plan.program.find_gpus())
            start_trainers_template(self._plan, info.gpus)
            self._fleet.note(Host(address, name))
            self._fleet.note(Prepared(address, info))
            self._policy.add_own_machine(_as_ready(address, info))
        for host in hosts or ():
            self._add_host(host)
        self._act()

    @endpoint
    def attach(self, own_mesh: JobSupervisor, absent: Mapping[str, str]) -> None:
        """Takes over a detached job. `absent` has the cause for each host that was not reached."""
        fleet = self._fleet
        self._take_charge(own_mesh)
        supervisors = self._policy.supervisors()
        gone = {id_: absent[each.host] for id_, each in supervisors.items() if each.host in absent}
        actors = {id_: fleet.child(id_).actor for id_ in supervisors.keys() - gone}
        gone |= _troubles(
            {id_: actor.attach.call_one(actor, fleet.controller) for id_, actor in actors.items()},
            max(self._plan.settings.host_timeout, _LEAST_ATTACH_SECONDS),
        )
        for retired in fleet.retired.values():
            self._send(retired, ALREADY_LOGGED)
        for replica in self._policy.queued_replicas():
            self._send(events.Retired(replica, ReplicaOutcome.DISPLACED), ALREADY_LOGGED)
        mirrors = fleet.mirrors().keys() - gone
        _troubles({id_: actors[id_].upload_journals.call_one() for id_ in mirrors}, COPY_SECONDS)
        for entry in read_journals(self._plan.root / JOURNALS):
            self._take_reports([entry])
        self._send(reports.CaughtUp())
        self._policy.on_attached(
            [JobPolicy.Loss(id_, Cause.CRASH, why) for id_, why in gone.items()]
        )
        self._act()
        fleet.introduce_all()

    @endpoint
    def take_reports(self, entries: Sequence[Entry]) -> None:
        self._take_reports(entries)

    @endpoint
    def note_logged(self, logged: Logged) -> None:
        self._logged = logged

    @endpoint
    def is_another_leaving(self, replica: int) -> bool:
        return self._policy.is_another_leaving(replica)

    @endpoint
    def add_host(self, host: Host) -> None:
        self._add_host(host)
        self._act()

    @endpoint
    def on_host_gone(self, host: Host, cause: str) -> None:
        self._policy.on_host_gone(host.address, cause)
        self._act()

    @endpoint
    def add_replica(self, replica: int) -> None:
        self._policy.add_replica(replica)
        self._act()

    @endpoint
    def wind_down(self) -> None:
        """The replicas leave at the end of a step, with a checkpoint."""
        self._policy.wind_down()
        self._act()

    @endpoint
    def halt(self) -> None:
        """Ends the training where it is. Sends Stopped once no checkpoint is under way."""
        self._policy.halt()
        self._act()

    @endpoint
    def ask_for_stacks(self, replicas: Sequence[int]) -> None:
        for replica in replicas:
            if (supervisor := self._fleet.replica(replica)) is not None:
                supervisor.report_stacks.broadcast()

    @endpoint
    def run_drill(self, drill: Drill) -> None:
        if drill.replica is None:
            if (lighthouse := self._fleet.lighthouse()) is not None:
                lighthouse.run_drill.broadcast(drill)
        elif (supervisor := self._fleet.replica(drill.replica)) is not None:
            self._policy.expect_fault(drill.replica)
            supervisor.run_drill.broadcast(drill)

    @endpoint
    def confirm(self, receipt: reports.Receipt) -> None:
        for supervisor, stamp in receipt.stamps.items():
            if self._policy.is_current(supervisor):
                self._fleet.child(supervisor).actor.forget_until.broadcast(stamp)

    @endpoint
    @fails_the_actor
    def tick(self) -> None:
        if self._is_finished:
            return
        for supervisor in self._policy.supervisors():
            self._ping(supervisor)
        self._policy.tick()
        self._act()
        self._ticks += 1
        is_due = self._ticks % self._plan.ticks_in(_RECEIPT_SECONDS) == 0
        if is_due and self._plan.settings.detach and not self._policy.is_over:
            self._send(reports.Receipt(dict(self._stamps)))

    @endpoint
    def finish(self) -> str:
        """Stops all supervisors. Says why results are missing from the run folder, if any are."""
        fleet = self._fleet
        has_finished = any(each.how is ReplicaOutcome.FINISHED for each in fleet.retired.values())
        mirrors = fleet.mirrors() if has_finished else {}
        missing = collect_results(
            {info.root: fleet.child(id_).actor for id_, info in mirrors.items()}
        )
        self._policy.finish()
        self._act()
        self._is_finished, supervisors = True, self._policy.supervisors()
        # Hosts go last, since a trainer that still writes would bring a removed mirror back.
        hosts = [id_ for id_, each in supervisors.items() if each.role is SupervisorRole.HOST]
        endings = [fleet.stop(id_) for id_ in supervisors.keys() - hosts]
        _troubles(dict(enumerate(endings)), _KILL_SECONDS)
        endings += [*map(fleet.stop, hosts), *fleet.cleaning_up]
        _troubles(dict(enumerate(endings)), CLEANUP_SECONDS)
        return missing

    def __supervise__(self, failure: MeshFailure) -> bool:
        if (supervisor := self._fleet.id_named(failure.mesh_name)) is not None:
            self._on_failure(supervisor, cause_of_failure(failure), failure.cause)
            self._act()
        return failure.mesh_name not in _STORE_SERVERS

    def _take_charge(self, own_mesh: JobSupervisor) -> None:
        plan = self._plan
        serving = plan.folder_store(), plan.program.inputs_by_key(), plan.settings.keep_checkpoints
        files, views = (this_proc().spawn(name, StoreServer, *serving) for name in _STORE_SERVERS)
        self._fleet.controller = ControllerActors(own_mesh, files, views)
        repeat(own_mesh.tick.call_one, plan.tick_seconds)

    def _add_host(self, host: Host) -> None:
        if self._policy.add_host(host.address, host.name):
            self._fleet.note(host)

    def _ping(self, supervisor: int, afresh: bool = False) -> None:
        try:
            if self._fleet.child(supervisor).poll(
                lambda actor: actor.ping.call_one(self._logged), afresh
            ):
                self._policy.on_answer(supervisor)
        except SupervisionError as error:  # Of an attached supervisor's end, this is the only word.
            self._on_failure(supervisor, Cause.CRASH, _in_short(error))

    def _on_failure(self, supervisor: int, kind: Cause, cause: str) -> None:
        self._policy.on_failure(JobPolicy.Loss(supervisor, kind, cause))
        # The supervisors of a lost host fail in any order, and the policy is to blame the host.
        if host := self._policy.host_supervisor_of(supervisor):
            with contextlib.suppress(TimeoutError):
                if self._fleet.child(host).actor.ping.call_one().exception(timeout=0) is not None:
                    self._policy.on_failure(JobPolicy.Loss(host, kind, cause))

    def _send(self, message: ToController, stamp: float | None = None) -> None:
        self._controller.send((stamp, message))

    def _take_reports(self, entries: Sequence[Entry]) -> None:
        """They are of one supervisor. Steps come in runs, and go to the controller as such."""
        sender, newest = entries[-1].sender, entries[-1].stamp
        # The others were in a journal too.
        fresh = [entry for entry in entries if entry.stamp > self._stamps.get(sender, 0)]
        for entry in fresh:
            if not isinstance(entry.report, events.Advanced):  # It overtakes older steps.
                self._stamps[sender] = entry.stamp
        # Unless the job is detached, the log keeps to this machine's clock.
        skew = 0 if self._plan.settings.detach else time.time() - newest
        for are_steps, group in itertools.groupby(fresh, lambda e: isinstance(e.report, _STEPS)):
            run = list(group)
            if are_steps:
                self._send(reports.Steps([(entry.stamp + skew, entry.report) for entry in run]))
                for entry in run:
                    self._tell_policy(entry, is_wanted=False)
                self._act()
            else:
                for entry in run:
                    self._act_on_report(entry)

    def _act_on_report(self, entry: Entry) -> None:
        _, sender, report = entry
        if isinstance(report, events.Checkpointed) and not self._has_arrived(report):
            return  # Its host reports a failed upload, and skips one that has been overtaken.
        is_wanted = self._policy.is_current(sender) and not self._policy.is_over
        if isinstance(report, _FACTS) or (isinstance(report, reports.Writing) and report.is_news):
            self._send(report, self._stamp_of(entry))
        elif isinstance(report, events.Retired):
            pass  # The policy decides what becomes of the replica.
        elif isinstance(report, events.Event | reports.Stacks) and is_wanted:
            self._send(report, self._stamp_of(entry))
        self._tell_policy(entry, is_wanted)
        self._act(entry)

    def _has_arrived(self, checkpoint: events.Checkpointed) -> bool:
        """A newer one will do, since that may have taken its place."""
        if not checkpoint.needs_upload:
            return True
        with contextlib.suppress(OSError):
            return checkpoint.step <= (self._plan.folder.newest_checkpoint() or 0)
        return False

    def _tell_policy(self, entry: Entry, is_wanted: bool) -> None:
        policy, (stamp, sender, report) = self._policy, entry
        match report:
            case events.Committed(reporter, step):
                policy.on_committed(reporter, step, report.epoch > 0, reporter in report.replicas)
            case events.Checkpointed(step):
                policy.on_checkpoint(step)
            case events.Resumed(step):
                policy.on_resumed(step)
            case events.Started("trainer"):
                policy.on_trainer_started(sender)
            case events.Fault("trainer"):
                fault = JobPolicy.TrainerFault(report.kind, report.rank, report.gpu, stamp)
                policy.on_trainer_fault(sender, fault)
            case events.Retired():
                policy.on_retired(sender, report.how)
            case reports.Leaving(step, writes):
                policy.on_leaving(sender, step, writes)
            case reports.Writing():
                policy.on_writing(sender)
            case reports.HostReady(info) if is_wanted:
                policy.on_host_ready(sender, _as_ready(policy.host_of(sender), info))
            case reports.Notice():
                policy.on_notice(sender)
            case reports.Unfit(reason):
                policy.on_unfit(sender, reason)
            case reports.Isolated():
                policy.on_isolated(sender)
            case reports.Listening() if is_wanted:
                policy.on_listening(sender)
                self._fleet.announce_lighthouse(report)
            case reports.Evicted(replica) if is_wanted:
                if (supervisor := self._fleet.replica(replica)) is not None:
                    supervisor.receive.broadcast(report)

    def _stamp_of(self, entry: Entry | None) -> float | None:
        return entry.stamp if entry is not None and self._plan.settings.detach else None

    def _act(self, cause: Entry | None = None) -> None:
        """`cause` is the report that the policy has just been told of."""
        changes, actions = self._policy.take_effects()
        try:
            for action in actions:
                if not self._fleet.carry_out(action):
                    self._carry_out(action, cause)
        finally:  # The policy has applied them, and the next controller must see the same.
            self._fleet.commit(changes)

    def _carry_out(self, action: object, cause: Entry | None) -> None:
        """The actions that concern the controller. The Fleet takes those for the supervisors."""
        fleet, report = self._fleet, None if cause is None else cause.report
        match action:
            case JobPolicy.HostReady() if isinstance(report, reports.HostReady):
                fleet.note(Prepared(action.host, report.info))
                started = events.Started("host", action.name, report.agent_pid)
                self._send(started, self._stamp_of(cause))
            case JobPolicy.LogRetirement():
                retired, stamp = events.Retired(action.replica, action.outcome), None
                if isinstance(report, events.Retired) and report.replica == action.replica:
                    retired, stamp = replace(report, how=action.outcome), self._stamp_of(cause)
                if action.outcome is not ReplicaOutcome.DISPLACED:
                    fleet.note(retired)
                self._send(retired, stamp)
            case JobPolicy.LogFault(role=role, replica=replica, host_name=host):
                self._send(events.Fault(_ROLES[role], replica, action.cause, action.detail, host))
            case JobPolicy.LogPlacement():
                self._send(events.Placed(action.replica, action.host_names))
            case JobPolicy.LogBadGpu():
                self._send(events.GpuSetAside(action.host_name, action.gpu, action.replica))
            case JobPolicy.DrainHost():
                name = fleet.infos.get(action.host, fleet.hosts[action.host]).name
                self._send(events.HostDraining(name, action.why))
            case JobPolicy.GiveUp():
                self._send(events.Halted(action.reason, action.can_checkpoint))
            case JobPolicy.ReplaceHost():
                self._send(reports.ReplaceHost(fleet.hosts[action.host], action.avoid))
            case JobPolicy.RenewHosts():
                self._send(reports.RenewHosts([fleet.hosts[host] for host in action.hosts]))
            case JobPolicy.PingHosts():
                for supervisor, _ in fleet.with_role(SupervisorRole.HOST):
                    self._ping(supervisor, afresh=True)
            case JobPolicy.LoseTouch():
                self._send(reports.OutOfTouch())
            case JobPolicy.Halted():
                self._send(reports.Stopped())


def collect_results(mirrors: Mapping[Any, Any]) -> str:
    """Has the supervisor of each mirror send what was saved there. Says what is missing."""
    troubles = []
    for root, host in mirrors.items():  # In turn, since several may have saved the model.
        uploading = host.upload_results.call_one()
        if trouble := _troubles({root: uploading}, COPY_SECONDS).get(root) or uploading.get():
            troubles.append(
                f"a host has not handed over what was saved in {root}, and keeps it in "
                f"roost-saved-* ({trouble})"
            )
    return "; ".join(troubles)


def _as_ready(address: str, info: HostInfo) -> JobPolicy.HostReady:
    is_on_loopback = ipaddress.ip_address(info.ip).is_loopback
    gpus = len(info.gpus.gpus)
    return JobPolicy.HostReady(
        address, info.name, info.ip, is_on_loopback, info.sees_run_folder, gpus
    )


def _troubles(calls: Mapping[Any, Future[Any]], seconds: float) -> dict[Any, str]:
    """Waits for the calls, and says of those that fail or take too long what is wrong."""
    deadline, troubles = time.monotonic() + seconds, {}
    for key, call in calls.items():
        try:
            if (error := call.exception(timeout=max(deadline - time.monotonic(), 0))) is not None:
                troubles[key] = _in_short(error)
        except TimeoutError:
            troubles[key] = "it does not answer"
    return troubles


def _in_short(error: BaseException) -> str:
    """For the user, who did not make the call and need not hear of it."""
    return error._cause if isinstance(error, SupervisionError) else str(error)
