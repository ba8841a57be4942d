"""The steward of one replica."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from roost._common.procfs import is_stopped
from roost._core import GpuError
from roost._launch.endings import writing_seconds
from roost._launch.plan import Plan
from roost._launch.reports import Leaving, Listening, Stacks, ToJobActor, Writing
from roost._launch.site import Site
from roost._launch.supervisors.base import Child, Headquarters, Steward, fault_from
from roost._launch.supervisors.memory_files import MemoryFile
from roost._launch.supervisors.restarts import RestartBudget
from roost._launch.supervisors.stacks import read_stacks
from roost._launch.supervisors.trainer_actor import Saboteur, TrainerActor, Usher, WriterWatch
from roost._run.drills import Strike
from roost._run.events import Committed, Event, Fault, Joined, Joining, Retired, WarmingUp
from roost._run.gpu_faults import blame_gpu
from roost.actor import HostMesh, MeshFailure, endpoint

if TYPE_CHECKING:
    from roost._launch.supervisors.lighthouse_actors import LighthouseKeeper

# After these a checkpoint that is being written cannot be finished, or may be wrong.
_SPOIL_CHECKPOINTS = ("crash", "silent", "hung", "diverged")
_SILENT_TRAINER_SECONDS = 5
_SILENT_WRITER_SECONDS = 60
_SILENT_CONTROLLER_SECONDS = 10
_LEAST_START_SECONDS = 600
# Each time that such a replica rejoins, the others stand still until it is evicted again.
_COST_OF_BEING_CUT_OFF = 6
_COST_OF_A_GPU_FAULT = 4
# It may compile, and unlike a step it has no faster replica to be measured against.
_HANG_TIMEOUTS_FOR_WARM_UP = 6


@dataclass(frozen=True)
class Posting:
    """One replica on its hosts, for the life of one ReplicaActor, which runs on the first."""

    replica: int
    first_incarnation: int
    restarts: int
    hosts: HostMesh
    sites: Sequence[Site]
    slot: int

    def fatal_gpu_fault_file(self, rank: int) -> Path:
        """Has the cause if a GPU's fault has ended that rank's process."""
        return self.sites[0].folder.work / f"gpu-fault-{self.replica}-{rank}"

    def gpu_of(self, rank: int, plan: Plan) -> str:
        """The PCI address of the one that `roost.local_device` gives that rank."""
        count = plan.settings.ranks_per_host
        gpus = self.sites[rank // count].gpus.gpus_of(self.slot, count)
        return gpus[rank % count % len(gpus)].bus if gpus else "unknown"


@dataclass
class _Outgoing:
    """A trainer that is out of the job, and is killed once no rank is writing a checkpoint."""

    trainer: Child[TrainerActor]
    ranks: set[int]
    """Those that may still be."""
    then: Callable[[], None]
    is_writing: bool = False
    checks: int = 0
    checks_silent: int = 0


class ReplicaActor(Steward):
    """Starts one replica's trainer procs, and starts them all again in place after each fault."""

    def __init__(self, name: str, plan: Plan, headquarters: Headquarters, posting: Posting) -> None:
        super().__init__(name, plan, headquarters)
        self._keep_journal_at(posting.sites[0])
        self._posting = posting
        self._replica = posting.replica
        self._incarnation = posting.first_incarnation
        self._restarts = posting.restarts
        self._keeper: LighthouseKeeper | None = None
        self._listening = Listening(0, "")
        self._lighthouse_file = MemoryFile.make("roost-lighthouse")
        self._budget = RestartBudget()
        self._is_leaving = False
        self._is_displaced = False
        self._trainer: Child[TrainerActor] | None = None
        self._outgoing: _Outgoing | None = None
        self._has_joined = False
        self._must_write: bool | None = None  # As it leaves.
        self._ended: dict[int, Retired] = {}  # By rank, like the next two.
        self._stack_files: dict[int, MemoryFile] = {}
        self._unwatched: dict[int, int] = {}  # The pids that the lighthouse may not be watching.
        self._checks_frozen = 0
        self._checks_unstarted = 0
        self._checks_warming_up: int | None = None
        self._standing = "starting"
        self._is_healing = False
        self._stays_down = 0.0  # Seconds after the next fault, as a drill has asked.
        self._back_at: float | None = None

    @endpoint
    def meet(self, keeper: LighthouseKeeper) -> None:
        self._keeper = keeper

    @endpoint
    def find_lighthouse(self, listening: Listening) -> None:
        """The trainer reads the file from a native thread, which a held GIL does not stop."""
        if listening > self._listening:
            self._listening = listening
            # Half an address leads nowhere.
            os.pwrite(self._lighthouse_file.descriptor, f"{listening.address}\n".encode(), 0)

    @endpoint
    def headquarters(self) -> Headquarters:
        return self._headquarters

    @endpoint
    def describe(self) -> str:
        return self._standing

    @endpoint
    def trainer_started(self, incarnation: int, rank: int, stack_file: MemoryFile) -> None:
        if incarnation == self._incarnation:
            self._stack_files[rank] = stack_file
            self._watch_for_freezes()

    @endpoint
    def trainer_reports(self, incarnation: int, event: Event) -> None:
        self._tell(event)
        if incarnation != self._incarnation:
            return
        if isinstance(event, WarmingUp | Joining):
            self._checks_warming_up = 0 if isinstance(event, WarmingUp) else None
        elif isinstance(event, Joined):
            self._has_joined = True
            self._unwatched.clear()
        elif isinstance(event, Committed) and self._replica in event.replicas:
            self._budget.reset()

    @endpoint
    def trainer_failed(self, incarnation: int, fault: Fault) -> None:
        if incarnation != self._incarnation or self._trainer is None:
            return
        if fault.kind == "hung":
            stacks = (f"Rank {rank}: {stack}" for rank, stack in self._stacks().items())
            fault = replace(fault, stack="\n".join(stacks))
        self._restart(fault)

    @endpoint
    def trainer_leaves(self, incarnation: int, step: int, writes: bool) -> None:
        if incarnation != self._incarnation or self._trainer is None:
            return
        self._is_leaving = True
        self._watch_for_freezes()
        if self._has_joined:
            self._tell(Leaving(self._replica, step, writes))
        else:
            self._must_write = False

    @endpoint
    def must_write(self) -> bool | None:
        """None until that is decided. All ranks get the same answer."""
        is_alone = self._checks_alone > self._plan.checks_in(_SILENT_CONTROLLER_SECONDS)
        if self._must_write is None and is_alone:
            self._must_write = False
        return self._must_write

    @endpoint
    def let_go(self, must_write: bool) -> None:
        if self._must_write is None:
            self._must_write = must_write

    @endpoint
    def trainer_writes(self, incarnation: int, rank: int, is_done: bool) -> None:
        if incarnation != self._incarnation or (outgoing := self._outgoing) is None:
            return
        outgoing.checks_silent = 0
        if is_done:
            outgoing.ranks.discard(rank)
        elif not outgoing.is_writing:
            outgoing.is_writing = True
            self._tell(Writing(self._replica, is_news=True))
        if not outgoing.ranks:
            self._kill_outgoing()

    @endpoint
    def tell_stacks(self) -> None:
        self._tell(Stacks(self._replica, {} if self._trainer is None else self._stacks()))

    @endpoint
    def halt(self) -> None:
        """Ends the trainer where it is, but for a checkpoint that it is writing."""
        self._is_leaving = True
        if self._trainer is not None:
            self._end_trainer(self._depart, may_finish_writing=True)
        self._come_back_if_due()

    @endpoint
    def trainer_ended(self, incarnation: int, rank: int, retired: Retired) -> None:
        if incarnation != self._incarnation or self._trainer is None:
            return
        self._ended[rank] = retired
        if len(self._ended) == self._plan.settings.procs_per_replica:
            trainer, self._trainer = self._trainer, None
            trainer.stop(timeout=10).get()
            self._tell(self._departure() if self._ended[0].how == "left" else self._ended[0])

    @endpoint
    def sabotage(self, strike: Strike) -> None:
        if self._trainer is not None:
            self._stays_down = strike.down
            self._trainer.visit(Saboteur, strike)

    @endpoint
    def wind_down(self, to_move: bool = False) -> None:
        self._is_leaving, self._is_displaced = True, to_move
        if self._trainer is not None:
            self._trainer.visit(Usher)

    @endpoint
    def job_finished(self) -> None:
        """Nobody is to wait for a replica that a drill keeps down."""
        if self._back_at is not None:
            self._back_at = None
            self._tell(Retired(self._replica, "late"))

    @endpoint
    def move(self) -> None:
        """To other GPUs. A trainer that has yet to join has nothing to hand over, and may hang."""
        self._is_leaving = self._is_displaced = True
        if self._trainer is not None and not self._is_healing:
            self._trainer.visit(Usher)
        elif self._trainer is not None:
            self._end_trainer(self._depart, may_finish_writing=False)

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._trainer is not None and self._trainer.suffered(failure):
            self._restart(self._with_gpus_part(fault_from(failure, "trainer", self._replica, "")))
        elif self._outgoing is not None and self._outgoing.trainer.suffered(failure):
            self._kill_outgoing()
        return True

    def _with_gpus_part(self, crash: Fault) -> Fault:
        """ROCm aborts the process at a GPU's fault, and Roost kills one stuck in a driver."""
        if crash.rank is None:
            return crash
        file, cause = self._posting.fatal_gpu_fault_file(crash.rank), ""
        with contextlib.suppress(OSError):
            cause = file.read_text().strip()
            file.unlink()
        if not cause:
            return crash
        fault = replace(crash, kind="exception", cause=f"{crash.cause}: {cause}", origin=cause)
        return blame_gpu(fault, GpuError(cause), self._posting.gpu_of(crash.rank, self._plan))

    def _tick(self) -> None:
        self._come_back_if_due()
        self._check_outgoing()
        self._check_start()
        self._check_warm_up()
        frozen = [rank for rank, pid in self._unwatched.items() if is_stopped(pid)]
        self._checks_frozen = self._checks_frozen + 1 if frozen else 0
        if self._checks_frozen > self._plan.checks_in(self._plan.settings.silence_timeout):
            cause = "it froze while it was " + ("leaving" if self._has_joined else "starting")
            self._restart(Fault("trainer", self._replica, "silent", cause, "", rank=frozen[0]))

    def _watch_for_freezes(self) -> None:
        """A trainer may freeze before its first heartbeat, or after its last."""
        here = range(self._plan.settings.ranks_per_host)
        self._unwatched = {
            rank: file.pid for rank, file in self._stack_files.items() if rank in here
        }

    def _check_start(self) -> None:
        settings = self._plan.settings
        if self._trainer is None or len(self._stack_files) == settings.procs_per_replica:
            return
        self._checks_unstarted += 1
        seconds = max(_HANG_TIMEOUTS_FOR_WARM_UP * settings.hang_timeout, _LEAST_START_SECONDS)
        if self._checks_unstarted > self._plan.checks_in(seconds):
            cause = f"its process has not started within {seconds:g} s"
            self._restart(Fault("trainer", self._replica, "hung", cause, ""))

    def _check_warm_up(self) -> None:
        if self._checks_warming_up is None:
            return
        self._checks_warming_up += 1
        seconds = _HANG_TIMEOUTS_FOR_WARM_UP * self._plan.settings.hang_timeout
        if self._checks_warming_up > self._plan.checks_in(seconds):
            cause = f"its warm-up has taken {seconds:g} s; if it needs more, raise --hang-timeout"
            gpu = self._posting.gpu_of(0, self._plan) if self._posting.sites[0].gpus.gpus else None
            self._restart(Fault("trainer", self._replica, "hung", cause, "", gpu=gpu))

    def _tell(self, message: ToJobActor) -> None:
        super()._tell(message)
        if isinstance(message, Committed | Fault | Retired):
            self._is_healing = isinstance(message, Fault)
        if isinstance(message, Committed):
            self._standing = f"at step {message.step}, loss {message.loss:.4f}"
        elif isinstance(message, Fault | Retired):
            self._standing = "healing" if isinstance(message, Fault) else message.how
            if self._standing == "displaced":
                self._standing = "has left its host, and needs a controller to get another"

    def _depart(self) -> None:
        self._tell(self._departure())

    def _departure(self) -> Retired:
        moves = self._is_displaced or self._knows_of_notice()
        return Retired(self._replica, "displaced" if moves else "left")

    def _stacks(self) -> dict[int, str]:
        per_host = self._plan.settings.ranks_per_host
        return read_stacks(self._posting.hosts, self._stack_files, per_host)

    def _restart(self, fault: Fault) -> None:
        if self._trainer is None:
            return
        site = self._posting.sites[(fault.rank or 0) // self._plan.settings.ranks_per_host]
        # The cause goes out first, ahead of whatever the death sets off.
        self._tell(replace(fault, host=site.hostname))
        self._end_trainer(lambda: self._go_on_after(fault), fault.kind not in _SPOIL_CHECKPOINTS)

    def _go_on_after(self, fault: Fault) -> None:
        if fault.kind == "no_majority":  # The job is about to stop.
            return
        delay = self._budget.next_delay(_cost_of(fault))
        if self._is_leaving or self._knows_of_notice():
            self._depart()
        elif (most := self._plan.settings.max_restarts) is not None and self._restarts >= most:
            self._tell(Retired(self._replica, "abandoned"))
        elif delay is None:
            self._tell(Retired(self._replica, "unwell"))
        else:
            time.sleep(delay)
            self._restarts += 1
            self._back_at, self._stays_down = time.monotonic() + self._stays_down, 0
            self._come_back_if_due()

    def _end_trainer(self, then: Callable[[], None], may_finish_writing: bool) -> None:
        """The others go on at once, also while this one finishes a checkpoint."""
        assert self._trainer is not None
        if self._keeper is not None:
            self._keeper.report_death.broadcast(self._replica, self._incarnation)
        ranks = set(range(self._plan.settings.procs_per_replica))
        self._outgoing = _Outgoing(self._trainer, ranks, then)
        self._trainer = self._checks_warming_up = None
        self._unwatched.clear()
        if may_finish_writing and self._has_joined:
            self._outgoing.trainer.visit(WriterWatch, self._own_mesh, self._incarnation)
        else:
            self._kill_outgoing()

    def _check_outgoing(self) -> None:
        if (outgoing := self._outgoing) is None:
            return
        outgoing.checks += 1
        outgoing.checks_silent += 1
        # A writer that gets no time on the processor may hold the GIL for long.
        silence = _SILENT_WRITER_SECONDS if outgoing.is_writing else _SILENT_TRAINER_SECONDS
        is_late = outgoing.checks > self._plan.checks_in(writing_seconds(self._plan.settings))
        if is_late or outgoing.checks_silent > self._plan.checks_in(silence):
            self._kill_outgoing()
        elif outgoing.is_writing:
            self._tell(Writing(self._replica, is_news=False))

    def _kill_outgoing(self) -> None:
        outgoing, self._outgoing = self._outgoing, None
        assert outgoing is not None
        outgoing.trainer.stop()
        outgoing.then()

    def _come_back_if_due(self) -> None:
        if self._back_at is None:
            return
        if self._is_leaving or self._has_notice:
            self._back_at = None
            self._depart()
        elif time.monotonic() >= self._back_at:
            self._back_at = None
            self._begin()

    def _begin(self) -> None:
        self._incarnation += 1
        self._ended.clear()
        self._stack_files.clear()
        self._has_joined, self._must_write, self._checks_unstarted = False, None, 0
        self._trainer = Child(
            self._posting.hosts,
            f"replica-{self._replica}.{self._restarts}",
            TrainerActor,
            *(self._plan, self._posting, self._incarnation, self._own_mesh),
            self._lighthouse_file.path,
            per_host={"ranks": self._plan.settings.ranks_per_host},
            **self._plan.trainer_template(self._posting.sites[0].gpus, self._posting.slot),
        )
        self._trainer.actor.start.broadcast(self._trainer.actor, self._restarts)


def _cost_of(fault: Fault) -> int:
    if fault.gpu is not None:
        return _COST_OF_A_GPU_FAULT
    return _COST_OF_BEING_CUT_OFF if fault.kind == "cut_off" else 1
