"""The supervisors that a job has on its hosts: it starts, stops and finds them as it is told."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from roost._common.addresses import network_host, split_address
from roost._common.private_files import check_own
from roost._core import JobPolicy, SupervisorRole
from roost._launch.plan import Plan
from roost._launch.reports import Listening, TrainerDied
from roost._launch.site import LOOPBACK, HostInfo
from roost._launch.supervisors.base import ControllerActors, Supervisor
from roost._launch.supervisors.child import SUPERVISOR_MODULES, Address, Child, host_mesh
from roost._launch.supervisors.host import CLEANUP_SECONDS, HostSupervisor
from roost._launch.supervisors.lighthouse import LighthouseSupervisor
from roost._launch.supervisors.replica import ReplicaSupervisor
from roost._launch.supervisors.trainer import Assignment
from roost._run import records
from roost._run.events import Retired
from roost._run.run_folder import DEPLOYMENT
from roost.actor import Future
from roost.actor._workers import Host

_CLASSES: dict[SupervisorRole, type[Supervisor]] = {
    SupervisorRole.HOST: HostSupervisor,
    SupervisorRole.LIGHTHOUSE: LighthouseSupervisor,
    SupervisorRole.REPLICA: ReplicaSupervisor,
}


@dataclass(frozen=True)
class Spawned:
    supervisor: int
    role: SupervisorRole
    address: Address


@dataclass(frozen=True)
class Prepared:
    host: str
    info: HostInfo


class Fleet:
    """It holds the job's policy, and what that leaves to its driver: addresses, paths and results.

    A detached job records the policy's changes and those facts in the run's store, as numbered
    files of JSON lines. Its next controller reads them to get the same Fleet.
    """

    controller: ControllerActors

    def __init__(self, plan: Plan) -> None:
        self._plan, self._store = plan, plan.folder_store()
        # By the clock, so that the ids also pass those that an earlier controller did not record.
        self.policy = JobPolicy(plan.recovery_settings(), time.time_ns())
        self.hosts: dict[str, Host] = {}  # By address, like the next. Both keep former hosts.
        self.infos: dict[str, HostInfo] = {}
        self.retired: dict[int, Retired] = {}
        self.listening = Listening()
        self._spawned: dict[int, Spawned] = {}  # Also those that have been stopped.
        self._children: dict[int, Child[Any]] = {}
        self._unstarted: list[Child[Any]] = []
        self.cleaning_up: list[Future[None]] = []
        """The ends of the supervisors of former hosts, which the controller's would cut short."""
        self._unrecorded: list[bytes] = []
        self._files = 0

    @classmethod
    def from_records(cls, plan: Plan) -> Fleet:
        fleet = cls(plan)
        for name in filter(str.isdecimal, fleet._store.list(DEPLOYMENT)):
            fleet._files = int(name) + 1
            with (path := fleet._store.read(f"{DEPLOYMENT}/{name}")).open("rb") as lines:
                check_own(path, os.fstat(lines.fileno()))
                for line in lines:
                    fleet._apply(records.loads(line))
        return fleet

    def note(self, fact: Host | Prepared | Spawned | Listening | Retired) -> None:
        self._apply(fact)
        self._keep([fact])

    def _apply(self, record: Any) -> None:
        match record:
            case Host():
                self.hosts[record.address] = record
            case Prepared(host, info):
                self.infos[host] = info
            case Spawned():
                self._spawned[record.supervisor] = record
            case Listening():
                self.listening = record
            case Retired():
                self.retired[record.replica] = record
            case _:
                self.policy.restore(record)

    def _keep(self, facts: Iterable[object]) -> None:
        if self._plan.settings.detach:
            self._unrecorded += map(records.dumps, facts)

    def commit(self, changes: Sequence[object]) -> None:
        """Records what has happened, and only then lets new supervisors begin."""
        self._keep(changes)
        if self._unrecorded:
            with contextlib.suppress(OSError):  # A full disk must not stop the training.
                self._store.write(f"{DEPLOYMENT}/{self._files:010d}", b"".join(self._unrecorded))
                self._files, self._unrecorded = self._files + 1, []
        unstarted, self._unstarted = self._unstarted, []
        for child in unstarted:
            child.actor.start.broadcast(child.actor)
        if unstarted:
            self._introduce_replicas()

    def child(self, supervisor: int) -> Child[Any]:
        if supervisor not in self._children:
            spawned = self._spawned[supervisor]
            self._children[supervisor] = Child.at(spawned.address, _CLASSES[spawned.role])
        return self._children[supervisor]

    def id_named(self, name: str) -> int | None:
        return next((id_ for id_, child in self._children.items() if child.name == name), None)

    def with_role(self, role: SupervisorRole) -> Iterator[tuple[int, JobPolicy.Supervisor]]:
        return ((id_, each) for id_, each in self.policy.supervisors().items() if each.role is role)

    def replica(self, replica: int) -> ReplicaSupervisor | None:
        supervisor = self.policy.supervisor_of(replica)
        return None if supervisor is None else self.child(supervisor).actor

    def replicas(self) -> dict[int, ReplicaSupervisor]:
        return {
            each.replica: self.child(id_).actor
            for id_, each in self.policy.supervisors().items()
            if each.replica is not None
        }

    def lighthouse(self) -> LighthouseSupervisor | None:
        supervisor = self.policy.lighthouse()
        return self.child(supervisor).actor if supervisor and supervisor in self._spawned else None

    def mirrors(self) -> dict[int, HostInfo]:
        """The hosts that do not see the run folder, by their supervisors."""
        ready = self.policy.ready_hosts()
        return {
            id_: self.infos[at] for id_, at in ready.items() if not self.infos[at].sees_run_folder
        }

    def carry_out(self, action: object) -> bool:
        """False unless it is one of the policy's actions for a supervisor."""
        match action:
            case JobPolicy.AddHost() if action.supervisor:
                others = [each.host for _, each in self.with_role(SupervisorRole.HOST)]
                ip = _ip_of(self.hosts[action.host], others)
                self._spawn(SupervisorRole.HOST, action.supervisor, action.host, ip)
            case JobPolicy.StartReplica():
                self._start_replica(action)
            case JobPolicy.StartLighthouse():
                self._start_lighthouse(action)
            case JobPolicy.StopSupervisor(has_cleanup=True):
                self.cleaning_up = [each for each in self.cleaning_up if each._poll() is None]
                self.cleaning_up.append(self.stop(action.supervisor))
            case JobPolicy.StopSupervisor() | JobPolicy.StopAgain():
                self.stop(action.supervisor)
            case JobPolicy.OrderReplica():
                self.child(action.supervisor).actor.follow.broadcast(action.order)
            case JobPolicy.ReportDeath():
                death = TrainerDied(action.replica, action.incarnation)
                self.child(action.lighthouse).actor.receive.broadcast(death)
            case JobPolicy.ReportProgress():
                self.child(action.lighthouse).actor.on_progress.broadcast()
            case JobPolicy.WarmUp():
                self.child(action.supervisor).actor.warm_up.broadcast()
            case _:
                return False
        return True

    def _start_replica(self, action: JobPolicy.StartReplica) -> None:
        assignment = Assignment(
            replica=action.replica,
            restarts=action.restarts,
            addresses=action.hosts,
            hosts=[self.infos[host] for host in action.hosts],
            ranks_per_host=self._plan.settings.ranks_per_host,
            slot=action.slot,
        )
        actor = self._spawn(SupervisorRole.REPLICA, action.supervisor, action.hosts[0], assignment)
        actor.receive.broadcast(self.listening)
        if (lighthouse := self.lighthouse()) is not None:
            actor.meet.broadcast(lighthouse)

    def _start_lighthouse(self, action: JobPolicy.StartLighthouse) -> None:
        info, dead = self.infos[action.host], self.policy.dead_incarnations()
        actor = self._spawn(SupervisorRole.LIGHTHOUSE, action.supervisor, action.host, info, dead)
        for id_, _ in self.with_role(SupervisorRole.REPLICA):
            if id_ in self._spawned:
                self.child(id_).actor.meet.broadcast(actor)

    def stop(self, supervisor: int) -> Future[None]:
        """What it has started is leased to it, and goes with it."""
        is_host = self._spawned[supervisor].role is SupervisorRole.HOST
        ending = self.child(supervisor).stop(CLEANUP_SECONDS if is_host else 0)
        del self._children[supervisor]
        return ending

    def introduce_all(self) -> None:
        """After attaching, since the last controller may have died before it had done so."""
        self.announce_lighthouse(self.listening)
        self._introduce_replicas()
        if (lighthouse := self.lighthouse()) is not None:
            for replica in self.replicas().values():
                replica.meet.broadcast(lighthouse)

    def announce_lighthouse(self, listening: Listening) -> None:
        if listening > self.listening:
            self.note(listening)
        for replica in self.replicas().values():
            replica.receive.broadcast(self.listening)

    def _introduce_replicas(self) -> None:
        """Lets the supervisors of a detached job go on from here without this controller."""
        if not self._plan.settings.detach or (lighthouse := self.lighthouse()) is None:
            return
        # A mirror may hold the only copy of the model, so it must wait to be asked for that.
        ending = (
            [] if self.mirrors() else [self.child(id_).actor for id_ in self.policy.supervisors()]
        )
        lighthouse.meet.broadcast(self.replicas(), ending)

    def _spawn(self, role: SupervisorRole, supervisor: int, host: str, *args: Any) -> Any:
        plan, is_lighthouse = self._plan, role is SupervisorRole.LIGHTHOUSE
        child = self._children[supervisor] = Child.spawn(
            host_mesh(plan, [host], plan.settings.detach, despite_notice=is_lighthouse),
            f"{role.name.lower()}-supervisor-{supervisor:x}",
            _CLASSES[role],
            *(supervisor, plan, self.controller, *args),
            preload=SUPERVISOR_MODULES,
        )
        self.note(Spawned(supervisor, role, child.address))
        self._unstarted.append(child)
        return child.actor


def _ip_of(host: Host, others: Iterable[str]) -> str:
    """As the controller sees it: to a machine itself, its name often leads to loopback."""
    if not host.address.startswith("tcp://"):
        return LOOPBACK
    name = split_address(host.address)[0]
    peers = (split_address(each)[0] for each in others if each.startswith("tcp://"))
    with contextlib.suppress(ValueError):
        return network_host(name, peers) if host.via is None else name
    return name
