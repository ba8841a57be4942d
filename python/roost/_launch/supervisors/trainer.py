"""The actor that runs a job's program, and the helpers that run beside it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from roost._common.output import ignore_failed_writes
from roost._common.printable import printable
from roost._common.stderr import warn
from roost._core import (
    Cause,
    Reason,
    ReplicaOutcome,
    admit_descendants_of,
    record_fatal_gpu_faults_in,
)
from roost._device import expect_gpus
from roost._launch.plan import Plan
from roost._launch.signals import take_hangup_for_sigterm
from roost._launch.site import LOOPBACK, HostInfo, set_own_host
from roost._launch.supervisors.base import JobMember, Supervisor
from roost._launch.supervisors.memory_files import MemoryFile
from roost._launch.supervisors.predecessor import take_over_gpu
from roost._launch.supervisors.stacks import offer_stack
from roost._launch.supervisors.step_reports import Batch, Batcher
from roost._launch.supervisors.unconverted import watch_for_lone_training
from roost._launch.torchrun import Rendezvous, open_store, reserve_store_port, set_variables
from roost._run.drills import Drill
from roost._run.events import (
    Advanced,
    Committed,
    Event,
    Fault,
    Halted,
    Joined,
    Measured,
    Retired,
    Started,
)
from roost._run.gpu_faults import blame_gpu
from roost._run.membership import (
    BrokenCollective,
    Dismissed,
    JobOver,
    Left,
    Membership,
    ask_granted_to_leave,
    cause_of,
    grant,
)
from roost.actor import Actor, Channel, Port, SupervisionError, current_rank, endpoint
from roost.actor._errors import format_traceback
from roost.actor._main_thread import finalize_process, on_main_thread
from roost.actor._runtime import process

_LEAVE_TIMEOUT_SECONDS = 10
_REFUSAL_SECONDS = 60
_LEAST_LINK_TIMEOUT_SECONDS = 2
_SUSPENDED_CONTROLLER_SECONDS = 5
_ADVANCE_SECONDS = 10
_WRITER = "roost-checkpoint"


@dataclass(frozen=True)
class Assignment:
    """One replica on its hosts, for the life of one supervisor, which runs on the first."""

    replica: int
    restarts: int
    """Under its earlier supervisors."""
    addresses: Sequence[str]
    hosts: Sequence[HostInfo]
    ranks_per_host: int
    slot: int

    def host_of(self, rank: int) -> HostInfo:
        return self.hosts[rank // self.ranks_per_host]

    def gpu_of(self, rank: int) -> str:
        """The PCI address of the one that `roost.local_device` gives that rank."""
        gpus = self.host_of(rank).gpus.gpus_of(self.slot, self.ranks_per_host)
        return gpus[rank % self.ranks_per_host % len(gpus)].bus if gpus else "unknown"

    def fatal_gpu_fault_file(self, rank: int) -> Path:
        """Has the cause if a GPU's fault has ended that rank's process."""
        return self.hosts[0].folder.work / f"gpu-fault-{self.replica}-{rank}"


@dataclass(frozen=True)
class RankStarted:
    stack_file: MemoryFile


@dataclass(frozen=True)
class RankLeaves:
    step: int
    writes: bool
    answer: Port[bool]
    """For one that does not write: whether it must after all."""


@dataclass(frozen=True)
class WriterStatus:
    is_done: bool


class FromTrainer(NamedTuple):
    """All that a trainer sends to its supervisor."""

    incarnation: int
    rank: int
    news: Event | Batch | RankStarted | RankLeaves | WriterStatus


class TrainerActor(JobMember):
    """Runs the job's program, as one rank of one incarnation of a replica."""

    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        incarnation: int,
        owner: Supervisor,
        lighthouse_file: Path,
    ) -> None:
        self._plan, self._assignment, self._owner = plan, assignment, owner
        self._rank = rank = current_rank().rank
        self._host = host = assignment.host_of(rank)
        self._completed = 0
        self._steps = Batcher(self._send_now, is_prompt=bool(plan.settings.inject))
        self._torch_store: object = None
        settings = plan.settings
        set_own_host(host)
        ignore_failed_writes()
        admit_descendants_of(os.getppid())  # So that a neighbour heals without TCP.
        with contextlib.suppress(OSError):  # Where the host lacks it, the worker's will have to do.
            os.chdir(plan.directory)
        self._membership = Membership(
            token=process().core.token,
            report=self._report,
            flush_reports=self._steps.flush,
            run_id=plan.run_id,
            lighthouse_file=lighthouse_file,
            listen=host.listen,
            link_timeout=max(settings.silence_timeout, _LEAST_LINK_TIMEOUT_SECONDS),
            replicas=settings.replicas,
            replica=assignment.replica,
            incarnation=incarnation,
            ranks=settings.procs_per_replica,
            directions=plan.directions(host.folder.checkpoints),
            store=host.open_store(plan, lambda: owner.controller.call_one().get().files),
            fetch_checkpoints=self._await_other_writers,
            is_to_write=self._is_to_write,
            supervised=True,
        )
        grant(self._membership)
        if plan.program.quiet or settings.detach:
            nth = rank // settings.ranks_per_host
            host.write_output_to(f"replica-{assignment.replica}" + (f"-host-{nth}" if nth else ""))
        self._send(RankStarted(offer_stack()))
        self._report(Started("trainer", host.name, os.getpid(), assignment.replica, rank))

    @endpoint
    def start(self, own_mesh: TrainerActor, restarts: int) -> None:
        if self._rank == 0:
            settings, port = self._plan.settings, 0
            ip = self._host.ip if settings.hosts_per_replica > 1 else LOOPBACK
            if settings.procs_per_replica > 1:
                self._torch_store, port = open_store(ip)
            elif self._plan.program.uses_process_group:
                port = reserve_store_port()
            own_mesh.run.broadcast(Rendezvous(ip, port, restarts))

    @endpoint
    def run(self, rendezvous: Rendezvous) -> None:
        member = self._membership
        set_variables(self._plan, self._host, member.replica, self._rank, rendezvous)
        if self._rank == 0:
            threading.Thread(
                target=self._report_advances, name="roost-advance", daemon=True
            ).start()
        try:
            if self._host.gpus.gpus:
                self._claim_gpu()
            on_main_thread(self._run_program)
        except (JobOver, Left) as ending:
            _await_writer(self._plan.write_seconds)
            how = ReplicaOutcome.LEFT if isinstance(ending, Left) else ReplicaOutcome.LATE
            self._send(Retired(member.replica, how))
        except BaseException as error:
            fault = self._fault_for(error)
            if self._plan.program.quiet or self._plan.settings.detach:
                print(printable(fault.cause), file=sys.stderr)
            self._send(fault)
        else:
            if member.participant is None:
                reason = "ended without making a roost.ft.Replica, or starting a TorchFT quorum"
                self._report(Halted(f"replica {member.replica} {reason}"))
                return
            member.participant.leave(True, _LEAVE_TIMEOUT_SECONDS)
            finished = ReplicaOutcome.FINISHED
            self._send(Retired(member.replica, finished, self._completed, member.leads_at_end))

    def _report_advances(self) -> None:
        member, before = self._membership, None
        with contextlib.suppress(RuntimeError):  # The runtime has ended.
            while True:
                time.sleep(min(self._plan.settings.hang_timeout / 4, _ADVANCE_SECONDS))
                if (position := member.position) != before:
                    self._report(Advanced(member.replica))
                before = position

    def _claim_gpu(self) -> None:
        expect_gpus()
        host, assignment = self._host, self._assignment
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with contextlib.suppress(OSError):  # Such a fault then shows as a plain crash.
            file = os.open(assignment.fatal_gpu_fault_file(self._rank), flags, 0o666)
            record_fatal_gpu_faults_in(file)
        # The agent's pid tells this machine's processes from those of others that share the folder.
        place = host.ip, os.getppid(), assignment.slot, self._rank % assignment.ranks_per_host
        take_over_gpu(host.folder.work / "-".join(map(str, ("trainer", *place))))

    def _await_other_writers(self) -> None:
        """A replica that leaves or fails is out of the view before its checkpoint is written."""
        plan, replica = self._plan, self._membership.replica
        patience = _SUSPENDED_CONTROLLER_SECONDS if plan.settings.is_local else None
        deadline = time.monotonic() + plan.write_seconds
        with contextlib.suppress(SupervisionError, TimeoutError):  # There is no controller to ask.
            ask = self._owner.controller.call_one().get().job.is_another_leaving.call_one
            while ask(replica).get(patience) and time.monotonic() < deadline:
                time.sleep(plan.tick_seconds)

    def _is_to_write(self, step: int, leads: bool) -> bool:
        """As it leaves. One that does not lead waits to hear whether its state is needed."""
        port, answer = Channel[bool].open()
        self._send(RankLeaves(step, leads, port))
        with contextlib.suppress(TimeoutError):
            return leads or answer.recv().get(self._plan.write_seconds)
        return False

    def _refuse(self, reason: str) -> NoReturn:
        self._report(Halted(reason))
        time.sleep(_REFUSAL_SECONDS)  # The controller ends it, if there is one.
        warn(reason)
        os._exit(1)

    def _run_program(self) -> None:
        import torch

        from roost.ft._seeds import derive_seed, seed_generators

        # The variable alone is capped at the number of cores, and must not depend on that.
        torch.set_num_threads(self._plan.settings.threads)
        # So that a script that seeds nothing still makes the same split of its data everywhere.
        rerun = self._plan.rerun
        seed_generators(derive_seed(rerun.run_id if rerun else self._plan.run_id, self._rank))
        take_hangup_for_sigterm()
        watch_for_lone_training(lambda: self._membership.participant is not None, self._refuse)
        try:
            self._plan.program.run()
        except SystemExit as request:
            if isinstance(request, JobOver | Left) or request.code not in (None, 0):
                raise
        self._membership.before_finishing()
        if not _await_writer(seconds := self._plan.write_seconds):
            raise TimeoutError(f"the last checkpoint has not been written within {seconds:g} s")
        finalize_process()  # While it is a member, so that a freeze is still noticed.

    def _fault_for(self, error: BaseException) -> Fault:
        member = self._membership
        kind, cause, origin = Cause.EXCEPTION, format_traceback(error), None
        if isinstance(error, Dismissed) and error._reason is not Reason.MISMATCH:
            kind, cause = Cause[error._reason.name], cause_of(error._reason, error._detail)
            origin = "diverged" if kind is Cause.DIVERGED else None
        elif isinstance(error, BrokenCollective):
            kind, cause = Cause.COLLECTIVE, str(error)
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            origin = f"{type(error).__qualname__} at {place.filename}:{place.lineno}"
        rank = self._rank if kind in (Cause.EXCEPTION, Cause.COLLECTIVE) else None
        host = self._host.name
        fault = Fault("trainer", member.replica, kind, cause, host, member.position, origin, rank)
        if kind is not Cause.EXCEPTION:
            return fault
        return blame_gpu(fault, error, self._assignment.gpu_of(self._rank))

    def _report(self, event: Event) -> None:
        self._steps.add(event) if isinstance(event, Committed | Measured) else self._send(event)
        if isinstance(event, Joined | Committed):
            self._completed = event.step

    def _send(self, news: Event | RankStarted | RankLeaves) -> None:
        self._steps.flush()
        self._send_now(news)

    def _send_now(self, news: Event | Batch | RankStarted | RankLeaves) -> None:
        self._owner.receive.broadcast(FromTrainer(self._membership.incarnation, self._rank, news))


def _await_writer(seconds: float) -> bool:
    """Whether the checkpoint that this process is writing, if any, is done in that time."""
    writers = [each for each in threading.enumerate() if each.name == _WRITER and each.is_alive()]
    for writer in writers:
        writer.join(seconds)
    return not any(writer.is_alive() for writer in writers)


class WriterWatch(JobMember):
    """Reports to its proc's supervisor for as long as a checkpoint is being written there."""

    def __init__(self, owner: Supervisor, incarnation: int) -> None:
        is_done = False
        while not is_done:
            is_done = _await_writer(0.5)
            status = WriterStatus(is_done)
            owner.receive.broadcast(FromTrainer(incarnation, current_rank().rank, status))


class DrillRunner(Actor):
    def __init__(self, drill: Drill) -> None:
        if current_rank().rank == (drill.rank or 0):
            drill.strike()


class LeaveRequest(Actor):
    """Asks its proc's trainer to leave. The TrainerActor is busy for as long as that runs."""

    def __init__(self) -> None:
        ask_granted_to_leave()
