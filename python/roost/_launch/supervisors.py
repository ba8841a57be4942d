"""The actors that keep a job's workers running.

The JobActor owns the lighthouse and the ReplicaActors, and each of those owns its trainer.
"""

from __future__ import annotations

import itertools
import socket
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from roost._launch.drills import Strike
from roost._launch.events import Fault, Halted, Retired
from roost._launch.plan import Plan
from roost._launch.restarts import RestartBudget
from roost._launch.workers import JobMember, LighthouseActor, Saboteur, TrainerActor, Usher
from roost.actor import Actor, Future, MeshFailure, SupervisionError, endpoint, this_host

A = TypeVar("A", bound=Actor)

# Incarnations must rise across restarts of a ReplicaActor too, so each of those gets a range.
_INCARNATIONS_PER_SUPERVISOR = 2**32
# The lighthouse or a ReplicaActor that lived this long did not fail for lack of a start.
_STABLE_SECONDS = 1.0
_WAIT_FOR_STACKS_SECONDS = 2.0

# Silence is counted in checks, so that time for which the controller was stopped does not count.
CHECKS_PER_SILENCE_TIMEOUT = 5

_child_numbers = itertools.count()


class Child(Generic[A]):
    """An actor in a proc of its own."""

    def __init__(self, role: str, cls: type[A], *args: Any, **proc_options: Any) -> None:
        self._name = f"{role}-{next(_child_numbers)}"
        self._born = time.monotonic()
        self._proc = this_host().spawn_procs(name=self._name, **proc_options)
        self.actor = self._proc.spawn(self._name, cls, *args)

    def suffered(self, failure: MeshFailure) -> bool:
        return failure.mesh_name == self._name

    def was_stable(self) -> bool:
        return time.monotonic() - self._born > _STABLE_SECONDS

    def visit(self, cls: type[Actor], *args: Any) -> None:
        """Runs an actor's constructor beside the child, which may be busy."""
        self._proc.spawn(f"visitor-{next(_child_numbers)}", cls, *args)

    def stop(self, timeout: float = 0) -> Future[None]:
        return self._proc.stop(timeout=timeout)


def _fault_from(failure: MeshFailure, role: str, replica: int | None) -> Fault:
    kind = "crash" if failure.proc_died else "exception"
    rank = failure.rank if role == "trainer" else None
    return Fault(role, replica, kind, failure.cause, socket.gethostname(), rank=rank)


class ReplicaActor(JobMember):
    """Starts one replica's trainer procs, and starts them all again in place after each fault."""

    def __init__(self, plan: Plan, replica: int, first_incarnation: int, job: JobActor) -> None:
        self._plan = plan
        self._replica = replica
        self._incarnation = first_incarnation
        self._job = job
        self._budget = RestartBudget()
        self._restarts = 0
        self._winding_down = False
        self._trainer: Child[TrainerActor] | None = None
        self._ended: dict[int, Retired] = {}  # By rank, like the next.
        self._unjoined: dict[int, int] = {}  # The pids that the lighthouse may not be watching.
        self._checks_frozen = 0

    @endpoint
    def start(self, own_mesh: ReplicaActor) -> None:
        self._own_mesh = own_mesh
        self._start_trainer()

    @endpoint
    def trainer_started(self, incarnation: int, rank: int, pid: int) -> None:
        if incarnation == self._incarnation:
            self._unjoined[rank] = pid

    @endpoint
    def trainer_joined(self, incarnation: int) -> None:
        if incarnation == self._incarnation:
            self._unjoined.clear()

    @endpoint
    def trainer_worked(self) -> None:
        self._budget.reset()

    @endpoint
    def trainer_failed(self, incarnation: int, fault: Fault) -> None:
        if incarnation == self._incarnation and self._trainer is not None:
            self._restart(replace(fault, stack=self._stacks()) if fault.kind == "hung" else fault)

    @endpoint
    def trainer_ended(self, incarnation: int, rank: int, retired: Retired) -> None:
        if incarnation != self._incarnation or self._trainer is None:
            return
        self._ended[rank] = retired
        if len(self._ended) == self._plan.settings.procs_per_replica:
            trainer, self._trainer = self._trainer, None
            trainer.stop(timeout=10).get()
            self._plan.controller.send(self._ended[0])

    @endpoint
    def check_trainer(self) -> None:
        """Restarts one that has frozen before it could send its first heartbeat."""
        frozen = [rank for rank, pid in self._unjoined.items() if _is_stopped(pid)]
        self._checks_frozen = self._checks_frozen + 1 if frozen else 0
        if self._checks_frozen > CHECKS_PER_SILENCE_TIMEOUT:
            cause, host = "it froze while it was starting", socket.gethostname()
            self._restart(Fault("trainer", self._replica, "silent", cause, host, rank=frozen[0]))

    @endpoint
    def sabotage(self, strike: Strike) -> None:
        if self._trainer is not None:
            self._trainer.visit(Saboteur, strike.signal, strike.rank)

    @endpoint
    def wind_down(self) -> None:
        self._winding_down = True
        if self._trainer is not None:
            self._trainer.visit(Usher)

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._trainer is not None and self._trainer.suffered(failure):
            self._restart(_fault_from(failure, "trainer", self._replica))
        return True

    def _stacks(self) -> str:
        """Each rank writes its own when it hears that it is evicted."""
        ranks = range(self._plan.settings.procs_per_replica)
        deadline = time.monotonic() + _WAIT_FOR_STACKS_SECONDS
        stacks: list[str] = []
        while time.monotonic() < deadline:
            time.sleep(0.02)
            paths = (self._plan.stack_file(self._replica, rank) for rank in ranks)
            before, stacks = stacks, [path.read_text() if path.exists() else "" for path in paths]
            if all(stacks) and stacks == before:
                break
        return "\n".join(
            f"Rank {rank}: {_below_launcher(stack)}" for rank, stack in enumerate(stacks) if stack
        )

    def _restart(self, fault: Fault) -> None:
        if self._trainer is None:
            return
        # The cause goes out first, ahead of whatever the death sets off.
        self._plan.controller.send(fault)
        self._job.report_death.broadcast(self._replica, self._incarnation)
        self._trainer.stop()
        self._trainer = None
        self._unjoined.clear()
        delay = self._budget.next_delay()
        if self._winding_down:
            self._plan.controller.send(Retired(self._replica, "left"))
        elif delay is None or self._restarts == self._plan.settings.max_restarts:
            self._plan.controller.send(Retired(self._replica, "abandoned"))
        else:
            time.sleep(delay)
            self._restarts += 1
            self._start_trainer()

    def _start_trainer(self) -> None:
        self._incarnation += 1
        self._ended.clear()
        threads = str(self._plan.settings.threads)
        self._trainer = Child(
            "trainer",
            TrainerActor,
            *(self._plan, self._replica, self._incarnation, self._own_mesh),
            per_host={"ranks": self._plan.settings.procs_per_replica},
            preload=(__name__, *self._plan.program.preload),
            env={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        )
        self._trainer.actor.start.broadcast(self._trainer.actor, self._restarts)


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"T"]
    except OSError:
        return False


def _below_launcher(stack: str) -> str:
    """The newest call comes first, so the launcher's own are at the end."""
    lines = stack.splitlines()
    marks = ('"<frozen runpy>"', "/runpy.py", str(Path(__file__).parent))
    return "\n".join(itertools.takewhile(lambda line: not any(m in line for m in marks), lines))


class JobActor(JobMember):
    """The top of the job's supervision tree."""

    _lighthouse: Child[LighthouseActor]
    _ping: Future[None]
    _checks_left: int

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._replicas: dict[int, Child[ReplicaActor]] = {}
        self._generations: dict[int, int] = defaultdict(int)
        self._budgets: dict[int | None, RestartBudget] = defaultdict(RestartBudget)

    @endpoint
    def start(self, own_mesh: JobActor) -> None:
        self._own_mesh = own_mesh
        self._start_lighthouse()
        for replica in range(self._plan.settings.replicas):
            self._start_replica(replica)

    @endpoint
    def add_replica(self, replica: int) -> None:
        self._start_replica(replica)

    @endpoint
    def wind_down(self) -> None:
        for child in self._replicas.values():
            child.actor.wind_down.broadcast()

    @endpoint
    def report_death(self, replica: int, incarnation: int) -> None:
        self._lighthouse.actor.report_death.broadcast(replica, incarnation)

    @endpoint
    def evict(self, replica: int, incarnation: int, fault: Fault) -> None:
        """The lighthouse has fenced a trainer that may still be alive."""
        self._replicas[replica].actor.trainer_failed.broadcast(incarnation, fault)

    @endpoint
    def check(self, starting: list[int]) -> None:
        """Replaces a lighthouse that has frozen. That one watches the trainers that have joined."""
        for replica in starting:
            self._replicas[replica].actor.check_trainer.broadcast()
        try:
            self._ping.get(timeout=0)
        except SupervisionError:
            return  # __supervise__ sees to that.
        except TimeoutError:
            self._checks_left -= 1
        else:
            self._ping = self._lighthouse.actor.ping.call_one()
            self._checks_left = CHECKS_PER_SILENCE_TIMEOUT
        if self._checks_left == 0:
            cause = "it did not answer within the silence timeout"
            self._restart_lighthouse(
                Fault("lighthouse", None, "silent", cause, socket.gethostname())
            )

    @endpoint
    def recovered(self) -> None:
        """A step has been committed since the last fault."""
        self._budgets[None].reset()

    @endpoint
    def strike(self, strike: Strike) -> None:
        if strike.replica is None:
            self._lighthouse.visit(Saboteur, strike.signal, 0)
        else:
            self._replicas[strike.replica].actor.sabotage.broadcast(strike)

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._lighthouse.suffered(failure):
            self._restart_lighthouse(_fault_from(failure, "lighthouse", None))
        for replica, child in self._replicas.items():
            if child.suffered(failure):
                # Its trainer was leased to it, and has gone with it.
                self._generations[replica] += 1
                self._own_mesh.report_death.broadcast(replica, self._first_incarnation(replica))
                if self._may_restart(child, _fault_from(failure, "supervisor", replica)):
                    self._start_replica(replica)
        return True

    def _may_restart(self, child: Child[Any], fault: Fault) -> bool:
        self._plan.controller.send(fault)
        child.stop()
        budget = self._budgets[fault.replica]
        if child.was_stable():
            budget.reset()
        delay = budget.next_delay()
        if delay is None:
            self._plan.controller.send(Halted(f"the {fault.role} fails at every start"))
            return False
        time.sleep(delay)
        return True

    def _first_incarnation(self, replica: int) -> int:
        return self._generations[replica] * _INCARNATIONS_PER_SUPERVISOR

    def _restart_lighthouse(self, fault: Fault) -> None:
        if self._may_restart(self._lighthouse, fault):
            self._start_lighthouse()

    def _start_lighthouse(self) -> None:
        self._lighthouse = Child(
            "lighthouse", LighthouseActor, self._plan, self._own_mesh, preload=(__name__,)
        )
        self._lighthouse.actor.serve.broadcast(self._lighthouse.actor)
        self._ping = self._lighthouse.actor.ping.call_one()
        self._checks_left = 4 * CHECKS_PER_SILENCE_TIMEOUT  # It has yet to start.

    def _start_replica(self, replica: int) -> None:
        self._replicas[replica] = child = Child(
            "replica",
            ReplicaActor,
            *(self._plan, replica, self._first_incarnation(replica), self._own_mesh),
            preload=(__name__,),
        )
        child.actor.start.broadcast(child.actor)
