"""The actor that runs a job's program, and those that visit its proc."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from roost._common.printable import printable
from roost._core import Reason, admit_descendants_of, record_fatal_gpu_faults_in
from roost._device import expect_gpus
from roost._launch.endings import writing_seconds
from roost._launch.plan import Plan
from roost._launch.site import LOOPBACK, settle_at
from roost._launch.staging.files import fetch_checkpoints
from roost._launch.supervisors.base import JobMember, take_sighup_for_sigterm
from roost._launch.supervisors.predecessor import take_over_gpu
from roost._launch.supervisors.stacks import offer_stack
from roost._launch.supervisors.unconverted import watch_for_lone_training
from roost._launch.torchrun import Meeting, open_store, promise_store, set_variables
from roost._run.drills import Strike
from roost._run.events import Advanced, Committed, Event, Fault, Halted, Joined, Retired, Started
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
    granted,
)
from roost.actor import Actor, SupervisionError, current_rank, endpoint
from roost.actor._errors import format_traceback
from roost.actor._main_thread import on_main_thread, wind_down
from roost.actor._runtime import process

if TYPE_CHECKING:
    from roost._launch.supervisors.replica_actor import Posting, ReplicaActor

_LEAVE_TIMEOUT_SECONDS = 10
_REFUSAL_SECONDS = 60
_LEAST_LINK_TIMEOUT_SECONDS = 2
_SUSPENDED_CONTROLLER_SECONDS = 5
_ADVANCE_SECONDS = 10
_WRITER = "roost-checkpoint"


class TrainerActor(JobMember):
    """Runs the job's program, as one rank of one incarnation of a replica."""

    def __init__(
        self,
        plan: Plan,
        posting: Posting,
        incarnation: int,
        owner: ReplicaActor,
        lighthouse_file: Path,
    ) -> None:
        self._plan, self._owner, settings = plan, owner, plan.settings
        self._rank = rank = current_rank().rank
        self._master = posting.sites[0].ip
        host = rank // settings.ranks_per_host
        self._site = site = posting.sites[host]
        self._posting = posting
        self._completed = 0
        self._store: object = None
        settle_at(site)
        admit_descendants_of(os.getppid())  # So that a neighbour heals without TCP.
        with contextlib.suppress(OSError):  # Where the host lacks it, the worker's will have to do.
            os.chdir(plan.directory)
        checkpoints = plan.directions.checkpoints
        checkpoints = checkpoints and replace(checkpoints, folder=site.folder.checkpoints)
        self._membership = Membership(
            token=process().core.token,
            report=self._report,
            run_id=plan.run_id,
            lighthouse_file=lighthouse_file,
            listen=site.listen,
            link_timeout=max(settings.silence_timeout, _LEAST_LINK_TIMEOUT_SECONDS),
            replicas=settings.replicas,
            replica=posting.replica,
            incarnation=incarnation,
            ranks=settings.procs_per_replica,
            directions=replace(plan.directions, checkpoints=checkpoints),
            fetch_checkpoints=self._fetch_checkpoints,
            is_to_write=self._is_to_write,
            supervised=True,
        )
        grant(self._membership)
        if plan.program.quiet or settings.detach:
            site.write_output_to(f"replica-{posting.replica}" + (f"-host-{host}" if host else ""))
        owner.trainer_started.broadcast(incarnation, rank, offer_stack())
        self._report(Started("trainer", site.hostname, os.getpid(), posting.replica, rank))

    @endpoint
    def start(self, own_mesh: TrainerActor, restarts: int) -> None:
        if self._rank == 0:
            settings, port = self._plan.settings, 0
            host = self._master if settings.hosts_per_replica > 1 else LOOPBACK
            if settings.procs_per_replica > 1:
                self._store, port = open_store(host)
            elif self._plan.program.meets:
                port = promise_store()
            own_mesh.run.broadcast(Meeting(host, port, restarts))

    @endpoint
    def run(self, meeting: Meeting) -> None:
        member = self._membership
        set_variables(self._plan, self._site, member.replica, self._rank, meeting)
        if self._rank == 0:
            threading.Thread(
                target=self._tell_of_advances, name="roost-advance", daemon=True
            ).start()
        try:
            if self._site.gpus.gpus:
                self._claim_gpu()
            on_main_thread(self._run_program)
        except (JobOver, Left) as ending:
            _await_writer(writing_seconds(self._plan.settings))
            self._retire(Retired(member.replica, "left" if isinstance(ending, Left) else "late"))
        except BaseException as error:
            fault = self._fault_for(error)
            if self._plan.program.quiet or self._plan.settings.detach:
                print(printable(fault.cause), file=sys.stderr)
            self._owner.trainer_failed.broadcast(member.incarnation, fault)
        else:
            if member.participant is None:
                reason = "ended without making a roost.ft.Replica, or starting a TorchFT quorum"
                self._report(Halted(f"replica {member.replica} {reason}"))
                return
            member.participant.leave(True, _LEAVE_TIMEOUT_SECONDS)
            self._retire(Retired(member.replica, "finished", self._completed, member.leads_at_end))

    def _tell_of_advances(self) -> None:
        member, before = self._membership, None
        with contextlib.suppress(RuntimeError):  # The runtime has ended.
            while True:
                time.sleep(min(self._plan.settings.hang_timeout / 4, _ADVANCE_SECONDS))
                if (position := member.position) != before:
                    self._report(Advanced(member.replica))
                before = position

    def _claim_gpu(self) -> None:
        expect_gpus()
        site, posting = self._site, self._posting
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with contextlib.suppress(OSError):  # Such a fault then shows as a plain crash.
            record_fatal_gpu_faults_in(
                os.open(posting.fatal_gpu_fault_file(self._rank), flags, 0o666)
            )
        # The agent tells this machine's processes from those of others that share the folder.
        place = site.ip, os.getppid(), posting.slot, self._rank % self._plan.settings.ranks_per_host
        take_over_gpu(site.folder.work / "-".join(map(str, ("trainer", *place))))

    def _fetch_checkpoints(self) -> None:
        settings, replica = self._plan.settings, self._membership.replica
        patience = _SUSPENDED_CONTROLLER_SECONDS if settings.is_local else None
        # Without a controller, those that this host sees are all there is.
        with contextlib.suppress(SupervisionError):
            headquarters = self._owner.headquarters.call_one().get()
            # One that leaves or fails gives up its seat before its checkpoint is written.
            deadline = time.monotonic() + writing_seconds(settings)
            asking = headquarters.job.is_another_leaving
            with contextlib.suppress(TimeoutError):
                while asking.call_one(replica).get(patience) and time.monotonic() < deadline:
                    time.sleep(self._plan.check_seconds)
            if self._site.is_mirror:
                fetch_checkpoints(headquarters.depot, self._plan.folder, self._site.folder)

    def _is_to_write(self, step: int, leads: bool) -> bool:
        """As it leaves. One that does not lead waits to hear whether its state is needed."""
        incarnation = self._membership.incarnation
        if self._rank == 0:
            self._owner.trainer_leaves.broadcast(incarnation, step, leads)
        if leads:
            return True
        deadline = time.monotonic() + writing_seconds(self._plan.settings)
        while (
            must := self._owner.must_write.call_one().get()
        ) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(must)

    def _refuse(self, reason: str) -> NoReturn:
        self._report(Halted(reason))
        time.sleep(_REFUSAL_SECONDS)  # The controller ends it, if there is one.
        print(f"roost: {reason}", file=sys.stderr, flush=True)
        os._exit(1)

    def _retire(self, retired: Retired) -> None:
        self._owner.trainer_ended.broadcast(self._membership.incarnation, self._rank, retired)

    def _run_program(self) -> None:
        import torch

        from roost.ft._seeds import derive_seed, seed_generators

        # The variable alone is capped at the number of cores, and must not depend on that.
        torch.set_num_threads(self._plan.settings.threads)
        # So that a script that seeds nothing still makes the same split of its data everywhere.
        rerun = self._plan.directions.rerun
        seed_generators(derive_seed(rerun.run_id if rerun else self._plan.run_id, self._rank))
        take_sighup_for_sigterm()
        watch_for_lone_training(lambda: self._membership.participant is not None, self._refuse)
        try:
            self._plan.program.main()
        except SystemExit as request:
            if isinstance(request, JobOver | Left) or request.code not in (None, 0):
                raise
        self._membership.before_finishing()
        if not _await_writer(seconds := writing_seconds(self._plan.settings)):
            raise TimeoutError(f"the last checkpoint has not been written within {seconds:g} s")
        wind_down()  # While it is a member, so that a freeze is still noticed.

    def _fault_for(self, error: BaseException) -> Fault:
        member = self._membership
        kind, cause, origin = "exception", format_traceback(error), None
        if isinstance(error, Dismissed) and error._reason is not Reason.MISMATCH:
            kind, cause = error._reason.name.lower(), cause_of(error._reason, error._detail)
            origin = kind if error._reason is Reason.DIVERGED else None
        elif isinstance(error, BrokenCollective):
            kind, cause = "collective", str(error)
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            origin = f"{type(error).__qualname__} at {place.filename}:{place.lineno}"
        rank = self._rank if kind in ("exception", "collective") else None
        host = self._site.hostname
        fault = Fault("trainer", member.replica, kind, cause, host, member.position, origin, rank)
        if kind != "exception":
            return fault
        return blame_gpu(fault, error, self._posting.gpu_of(self._rank, self._plan))

    def _report(self, event: Event) -> None:
        self._owner.trainer_reports.broadcast(self._membership.incarnation, event)
        if isinstance(event, Joined | Committed):
            self._completed = event.step


def _await_writer(seconds: float) -> bool:
    """Whether the checkpoint that this process is writing, if any, is done in that time."""
    writers = [each for each in threading.enumerate() if each.name == _WRITER and each.is_alive()]
    for writer in writers:
        writer.join(seconds)
    return not any(writer.is_alive() for writer in writers)


class WriterWatch(JobMember):
    """Tells its proc's supervisor for as long as a checkpoint is being written there."""

    def __init__(self, owner: ReplicaActor, incarnation: int) -> None:
        rank = current_rank().rank
        while not _await_writer(0.5):
            owner.trainer_writes.broadcast(incarnation, rank, is_done=False)
        owner.trainer_writes.broadcast(incarnation, rank, is_done=True)


class Saboteur(Actor):
    """Carries out a drill from inside its victim, so that it can hit no other process."""

    def __init__(self, strike: Strike) -> None:
        if current_rank().rank != strike.rank:
            return
        if strike.kind != "collective":
            os.kill(os.getpid(), signal.SIGKILL if strike.kind == "kill" else signal.SIGSTOP)
        elif (membership := granted()) is not None:
            membership.breaks_next_collective = True


class Usher(Actor):
    """Asks its proc's trainer to leave. The TrainerActor is busy for as long as that runs."""

    def __init__(self) -> None:
        ask_granted_to_leave()
