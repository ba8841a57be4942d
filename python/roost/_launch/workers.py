"""The actors that do a job's work: trainers and the lighthouse."""

from __future__ import annotations

import os
import socket
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from roost._core import Pause, Reason, Removal, RoostError, describe
from roost._launch.events import Committed, Event, Fault, Halted, Joined, Paused, Retired
from roost._launch.membership import (
    Dismissed,
    JobOver,
    Left,
    Membership,
    cause_of,
    grant,
    granted,
    start_lighthouse,
)
from roost._launch.plan import Plan
from roost._launch.torchrun import open_store, set_variables
from roost.actor import Actor, UndeliverableMessage, current_rank, endpoint
from roost.actor._errors import format_traceback
from roost.actor._main_thread import on_main_thread, wind_down
from roost.actor._runtime import process

if TYPE_CHECKING:
    from roost._launch.supervisors import JobActor, ReplicaActor

_LEAVE_TIMEOUT_SECONDS = 10


class JobMember(Actor):
    """Writes to others that may have died at any moment, which their supervisors see to."""

    def _handle_undeliverable_message(self, message: UndeliverableMessage) -> bool:
        return True


class TrainerActor(JobMember):
    """Runs the job's program, as one rank of one incarnation of a replica."""

    def __init__(self, plan: Plan, replica: int, incarnation: int, owner: ReplicaActor) -> None:
        self._plan = plan
        self._owner = owner
        self._rank = rank = current_rank().rank
        self._has_worked = False
        self._completed = 0
        self._store: object = None
        self._membership = Membership(
            token=process().core.token,
            report=self._report,
            run_id=plan.run_id,
            lighthouse_file=plan.work / "lighthouse",
            replicas=plan.settings.replicas,
            replica=replica,
            incarnation=incarnation,
            ranks=plan.settings.procs_per_replica,
            directions=plan.directions,
            stack_file=plan.stack_file(replica, rank).open("w"),
            supervised=True,
        )
        grant(self._membership)
        if plan.program.quiet:
            plan.write_output_to(f"replica-{replica}")
        owner.trainer_started.broadcast(incarnation, rank, os.getpid())
        plan.announce("trainer", replica, rank)

    @endpoint
    def start(self, own_mesh: TrainerActor, restarts: int) -> None:
        if self._rank == 0:
            self._store, port = open_store() if self._plan.program.meets else (None, 0)
            own_mesh.run.broadcast(port, restarts)

    @endpoint
    def run(self, port: int, restarts: int) -> None:
        member = self._membership
        set_variables(self._plan, member.replica, self._rank, port, restarts)
        try:
            on_main_thread(self._run_program)
        except (JobOver, Left) as ending:
            self._retire(Retired(member.replica, "left" if isinstance(ending, Left) else "late"))
        except BaseException as error:
            fault = self._fault_for(error)
            if self._plan.program.quiet:
                print(fault.cause, file=sys.stderr)
            self._owner.trainer_failed.broadcast(member.incarnation, fault)
        else:
            if member.participant is None:
                reason = "ended without making a roost.ft.Replica, or starting a TorchFT quorum"
                self._plan.controller.send(Halted(f"replica {member.replica} {reason}"))
                return
            member.participant.leave(True, _LEAVE_TIMEOUT_SECONDS)
            self._retire(Retired(member.replica, "finished", self._completed))

    def _retire(self, retired: Retired) -> None:
        self._owner.trainer_ended.broadcast(self._membership.incarnation, self._rank, retired)

    def _run_program(self) -> None:
        import torch

        # The variable alone is capped at the number of cores, and must not depend on that.
        torch.set_num_threads(self._plan.settings.threads)
        try:
            self._plan.program.main()
        except SystemExit as request:
            if isinstance(request, JobOver | Left) or request.code not in (None, 0):
                raise
        wind_down()  # While it is a member, so that a freeze is still noticed.

    def _fault_for(self, error: BaseException) -> Fault:
        member = self._membership
        kind, cause, origin = "exception", format_traceback(error), None
        if isinstance(error, Dismissed) and error._reason is not Reason.MISMATCH:
            kind, cause = error._reason.name.lower(), cause_of(error._reason, error._detail)
            origin = kind if error._reason is Reason.DIVERGED else None
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            origin = f"{type(error).__qualname__} at {place.filename}:{place.lineno}"
        rank = self._rank if kind == "exception" else None
        host = socket.gethostname()
        return Fault("trainer", member.replica, kind, cause, host, member.position, origin, rank)

    def _report(self, event: Event) -> None:
        self._plan.controller.send(event)
        if isinstance(event, Joined | Committed):
            self._completed = event.step
        if isinstance(event, Joined):
            self._owner.trainer_joined.broadcast(self._membership.incarnation)
        elif isinstance(event, Committed) and self._membership.replica in event.replicas:
            if not self._has_worked:
                self._owner.trainer_worked.broadcast()
            self._has_worked = True


class LighthouseActor(JobMember):
    """Holds the lighthouse, which runs on a native thread, and passes on what it decides."""

    def __init__(self, plan: Plan, owner: JobActor) -> None:
        self._plan = plan
        self._owner = owner
        plan.announce("lighthouse")
        self._lighthouse = start_lighthouse(
            plan.view_store,
            process().core.token,
            replicas=plan.settings.replicas,
            min_replicas=plan.settings.min_replicas,
            silence_timeout=plan.settings.silence_timeout,
            hang_timeout=plan.settings.hang_timeout,
        )
        (plan.work / "lighthouse").write_text(self._lighthouse.address)

    @endpoint
    def serve(self, own_mesh: LighthouseActor) -> None:
        threading.Thread(target=self._relay, args=(own_mesh,), daemon=True).start()

    @endpoint
    def ping(self) -> None:
        pass

    @endpoint
    def give_up(self, error: RoostError) -> None:
        """Fails this actor, so that its owner hears the cause and starts a successor."""
        raise error

    @endpoint
    def report_death(self, replica: int, incarnation: int) -> None:
        self._lighthouse.report_death(replica, incarnation)

    def _relay(self, own_mesh: LighthouseActor) -> None:
        try:
            while True:
                event = self._lighthouse.next_event(3600)
                if isinstance(event, Removal):
                    if event.reason in (Reason.SILENT, Reason.HUNG, Reason.CUT_OFF):
                        self._evict(event)
                elif isinstance(event, Pause):
                    self._plan.controller.send(Paused(event.replica, event.seconds))
                elif event is not None and event is not Reason.JOB_OVER:
                    self._plan.controller.send(Halted(describe(event)))
        except RoostError as error:
            own_mesh.give_up.broadcast(error)

    def _evict(self, removal: Removal) -> None:
        cause = cause_of(removal.reason, removal.detail)
        kind = removal.reason.name.lower()
        fault = Fault("trainer", removal.replica, kind, cause, socket.gethostname())
        self._owner.evict.broadcast(removal.replica, removal.incarnation, fault)


class Saboteur(Actor):
    """Carries out a drill from inside its victim, so that it can hit no other process."""

    def __init__(self, signal: int, rank: int) -> None:
        if current_rank().rank == rank:
            os.kill(os.getpid(), signal)


class Usher(Actor):
    """Asks its proc's trainer to leave. The TrainerActor is busy for as long as that runs."""

    def __init__(self) -> None:
        if (membership := granted()) is not None:
            membership.ask_to_leave()
