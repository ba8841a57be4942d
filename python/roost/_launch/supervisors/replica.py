"""The supervisor of one replica. It drives a ReplicaPolicy."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import cast

from roost import _core
from roost._common.procfs import is_stopped
from roost._core import Cause, GpuError, ReplicaOrder, ReplicaOutcome, ReplicaPolicy
from roost._launch.plan import Plan
from roost._launch.reports import Evicted, Leaving, Listening, Report, Stacks, TrainerDied, Writing
from roost._launch.supervisors.base import (
    ControllerActors,
    Supervisor,
    call_later,
    cause_of_failure,
    not_uploaded,
)
from roost._launch.supervisors.child import Child, host_mesh
from roost._launch.supervisors.memory_files import MemoryFile
from roost._launch.supervisors.stacks import read_stacks
from roost._launch.supervisors.step_reports import Batch
from roost._launch.supervisors.trainer import (
    Assignment,
    DrillRunner,
    FromTrainer,
    LeaveRequest,
    RankLeaves,
    RankStarted,
    TrainerActor,
    WriterStatus,
    WriterWatch,
)
from roost._run.checkpoints import CheckpointFolder
from roost._run.drills import Drill
from roost._run.events import (
    Checkpointed,
    Committed,
    Event,
    Fault,
    Joined,
    Joining,
    Retired,
    WarmingUp,
)
from roost._run.gpu_faults import blame_gpu
from roost.actor import MeshFailure, Port, endpoint

_SILENT_CONTROLLER_SECONDS = 10
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class _Flushed:
    """A report that was held back until the run's store had what it speaks of."""

    report: Report


class ReplicaSupervisor(Supervisor):
    """Starts one replica's trainer procs, and starts them all again in place after each fault."""

    def __init__(
        self, supervisor_id: int, plan: Plan, controller: ControllerActors, assignment: Assignment
    ) -> None:
        super().__init__(supervisor_id, plan, controller)
        self._assignment, self._replica = assignment, assignment.replica
        self._keep_journal_on(host := assignment.hosts[0])
        self._policy = ReplicaPolicy(
            plan.recovery_settings(), supervisor_id, assignment.restarts, bool(host.gpus.gpus)
        )
        self._hosts = host_mesh(plan, assignment.addresses)
        self._store = host.open_store(plan, lambda: self._controller.files)
        self._flusher = ThreadPoolExecutor(1, "roost-flush")
        self._reports_held = 0
        self._lighthouse: Supervisor | None = None
        self._listening = Listening()
        self._lighthouse_file = MemoryFile.make("roost-lighthouse")
        self._status = "starting"

        # Of the current trainer.
        self._trainer: Child[TrainerActor] | None = None
        self._stack_files: dict[int, MemoryFile] = {}  # By rank.
        self._end_of_rank_0: Retired | None = None
        self._must_write: bool | None = None  # A checkpoint, as it leaves.
        self._waiting_to_leave: list[Port[bool]] = []

    @endpoint
    def meet(self, lighthouse: Supervisor) -> None:
        self._lighthouse = lighthouse

    @endpoint
    def status(self) -> str:
        return self._status

    @endpoint
    def report_stacks(self) -> None:
        self._report(Stacks(self._replica, self._stacks() if self._policy.is_running else {}))

    @endpoint
    def run_drill(self, drill: Drill) -> None:
        if self._trainer is not None and self._policy.is_running:
            self._policy.stay_down(drill.down)
            self._trainer.run_beside(DrillRunner, drill)

    @endpoint
    def follow(self, order: ReplicaOrder) -> None:
        self._pass_notice_on()
        match order:
            case ReplicaOrder.LEAVE | ReplicaOrder.LEAVE_HOST:
                self._policy.wind_down(order is ReplicaOrder.LEAVE_HOST)
            case ReplicaOrder.LEAVE_GPUS:
                self._policy.leave_gpus()
            case ReplicaOrder.HALT:
                self._policy.halt()
            case ReplicaOrder.JOB_FINISHED:
                self._policy.on_job_finished()
            case ReplicaOrder.GO_WITHOUT_CHECKPOINT | ReplicaOrder.WRITE_CHECKPOINT_AND_GO:
                self._let_go(must_write=order is ReplicaOrder.WRITE_CHECKPOINT_AND_GO)
        self._act()

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._trainer is not None and self._trainer.has_failed_in(failure):
            if self._policy.is_running:
                self._on_fault(self._fault_from(failure))
            else:
                self._policy.on_writer_died()
            self._act()
        return True

    def _receive(self, message: object) -> None:
        match message:
            case FromTrainer(incarnation, rank, news):
                if isinstance(news, Batch):
                    self._report_all(news.events)
                elif isinstance(news, Checkpointed):
                    self._report_once_flushed(news)
                elif isinstance(news, Event) and not isinstance(news, Fault | Retired):
                    self._report(news)  # It is true of an earlier incarnation too.
                if incarnation == self._policy.incarnation:
                    self._on_trainer_news(rank, news)
            case Evicted(_, incarnation, fault) if incarnation == self._policy.incarnation:
                self._on_fault(self._with_stacks(fault) if fault.kind is Cause.HUNG else fault)
            case Listening() if message > self._listening:
                # The trainer reads the file from a native thread, which a held GIL does not stop.
                # The line's end shows it that the address is whole.
                self._listening = message
                os.pwrite(self._lighthouse_file.descriptor, f"{message.address}\n".encode(), 0)
            case _Flushed(report):
                self._reports_held -= 1
                self._report(report)

    def _on_trainer_news(self, rank: int, news: object) -> None:
        policy = self._policy
        match news:
            case Batch(events):
                if steps := [event for _, event in events if isinstance(event, Committed)]:
                    policy.on_committed(any(self._replica in step.replicas for step in steps))
                    self._status = f"at step {steps[-1].step}, loss {steps[-1].loss:.4f}"
            case RankStarted(stack_file):
                self._stack_files[rank] = stack_file
                policy.on_rank_started()
            case WarmingUp():
                policy.on_warming_up()
            case Joining():
                policy.on_joining()
            case Joined():
                policy.on_joined()
            case Fault():
                self._on_fault(news)
            case RankLeaves() if policy.is_running:
                self._on_rank_leaves(rank, news)
            case WriterStatus(is_done):
                policy.on_writer(rank, is_done)
            case Retired():
                self._end_of_rank_0 = news if rank == 0 else self._end_of_rank_0
                self._pass_notice_on()
                policy.on_rank_ended(rank, news.how)

    def _on_fault(self, fault: Fault) -> None:
        if self._policy.is_running:
            self._report_fault(fault)  # The cause goes out ahead of whatever the death sets off.
            self._pass_notice_on()
            self._policy.on_fault(fault.kind, fault.gpu is not None)

    def _on_rank_leaves(self, rank: int, news: RankLeaves) -> None:
        self._policy.on_leaving()
        if not news.writes:
            self._waiting_to_leave.append(news.answer)
        if self._must_write is not None or not self._policy.has_joined:
            self._let_go(must_write=False)
        if rank == 0 and self._policy.has_joined:
            self._report(Leaving(news.step, news.writes))

    def _let_go(self, must_write: bool) -> None:
        """The first decision counts, so that all ranks get the same answer."""
        if self._must_write is None:
            self._must_write = must_write
        while self._waiting_to_leave:
            self._waiting_to_leave.pop().send(self._must_write)

    def _tick(self) -> None:
        if self._waiting_to_leave and self._is_alone_for(_SILENT_CONTROLLER_SECONDS):
            self._let_go(must_write=False)
        if self._reports_held:
            self._report(Writing(self._replica))
        watched = (
            range(self._plan.settings.ranks_per_host) if self._policy.watches_for_freezes else ()
        )
        frozen = (
            r for r, file in self._stack_files.items() if r in watched and is_stopped(file.pid)
        )
        self._pass_notice_on()
        self._policy.tick(next(frozen, None))

    def _pass_notice_on(self) -> None:
        if self._knows_of_notice():
            self._policy.on_notice()

    def _carry_out_actions(self) -> None:
        for action in self._policy.take_actions():
            trainer = cast(Child[TrainerActor], self._trainer)  # There is one for these actions.
            match action:
                case ReplicaPolicy.StartTrainer():
                    self._start_trainer(action.incarnation, action.restarts)
                case ReplicaPolicy.StopTrainer():
                    self._trainer = None
                    ending = trainer.stop(_EXIT_SECONDS if action.gracefully else 0)
                    if action.gracefully:
                        ending.get()
                case ReplicaPolicy.ReportDeath() if self._lighthouse is not None:
                    self._lighthouse.receive.broadcast(
                        TrainerDied(self._replica, action.incarnation)
                    )
                case ReplicaPolicy.AskToLeave():
                    trainer.run_beside(LeaveRequest)
                case ReplicaPolicy.WatchWriters():
                    trainer.run_beside(WriterWatch, self._own_mesh, self._policy.incarnation)
                case ReplicaPolicy.ReportWriting():
                    self._report(Writing(self._replica, action.is_news))
                case ReplicaPolicy.Retire():
                    self._retire(action.outcome)
                case _core.Timeout():
                    self._report_timeout(action)
                case _core.Wake():
                    call_later(action.seconds, self._own_mesh.wake.call_one)

    def _start_trainer(self, incarnation: int, restarts: int) -> None:
        plan, assignment = self._plan, self._assignment
        self._stack_files, self._waiting_to_leave = {}, []
        self._end_of_rank_0 = self._must_write = None
        self._trainer = Child.spawn(
            self._hosts,
            f"replica-{self._replica}.{restarts}",
            TrainerActor,
            *(plan, assignment, incarnation, self._own_mesh, self._lighthouse_file.path),
            per_host={"ranks": plan.settings.ranks_per_host},
            **plan.trainer_template(assignment.hosts[0].gpus, assignment.slot),
        )
        self._trainer.actor.start.broadcast(self._trainer.actor, restarts)

    def _retire(self, outcome: ReplicaOutcome) -> None:
        self._status = outcome.name.lower()
        if outcome is ReplicaOutcome.DISPLACED:
            self._status = "has left its host, and needs a controller to get another"
        retired = self._end_of_rank_0 or Retired(self._replica, outcome)
        self._report_once_flushed(replace(retired, how=outcome))

    def _report_once_flushed(self, report: Checkpointed | Retired) -> None:
        """The controller counts on a checkpoint that it is told of, and stops a retired replica."""
        if not self._reports_held and self._store.is_flushed():
            self._report(report)
        else:
            self._reports_held += 1
            self._flusher.submit(self._flush, report)

    def _flush(self, report: Report) -> None:
        try:
            failures = self._store.flush()
            if isinstance(report, Checkpointed):
                error = failures.get(CheckpointFolder(self._store).key(report.step))
                # Without a controller it stays here, and the next one has it sent.
                if error is not None and not isinstance(error, ConnectionError):
                    report = not_uploaded(report.step, error)
        finally:
            self._own_mesh.receive.call_one(_Flushed(report))

    def _report_fault(self, fault: Fault) -> None:
        self._status = "healing"
        self._report(replace(fault, host=self._assignment.host_of(fault.rank or 0).name))

    def _report_timeout(self, timeout: _core.Timeout) -> None:
        gpu = self._assignment.gpu_of(0) if timeout.suspects_gpu else None
        fault = Fault("trainer", self._replica, timeout.cause, timeout.detail, "")
        self._report_fault(replace(fault, rank=timeout.rank, gpu=gpu))

    def _fault_from(self, failure: MeshFailure) -> Fault:
        """ROCm aborts the process at a GPU's fault, and Roost kills one stuck in a driver."""
        rank, kind = failure.rank, cause_of_failure(failure)
        fault = Fault("trainer", self._replica, kind, failure.cause, "", rank=rank)
        file, of_gpu = self._assignment.fatal_gpu_fault_file(rank), ""
        with contextlib.suppress(OSError):
            of_gpu = file.read_text().strip()
            file.unlink()
        if not of_gpu:
            return fault
        fault = replace(
            fault, kind=Cause.EXCEPTION, cause=f"{fault.cause}: {of_gpu}", origin=of_gpu
        )
        return blame_gpu(fault, GpuError(of_gpu), self._assignment.gpu_of(rank))

    def _with_stacks(self, fault: Fault) -> Fault:
        stacks = self._stacks() if self._policy.is_running else {}
        return replace(fault, stack="\n".join(f"Rank {r}: {stack}" for r, stack in stacks.items()))

    def _stacks(self) -> dict[int, str]:
        return read_stacks(self._hosts, self._stack_files, self._plan.settings.ranks_per_host)
