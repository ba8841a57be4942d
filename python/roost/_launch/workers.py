"""The actors that do a job's work: trainers and the lighthouse."""

from __future__ import annotations

import os
import socket
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from roost._core import Reason, Removal, RoostError, describe
from roost._launch.events import Committed, Event, Fault, Halted, Joined, Retired
from roost._launch.membership import Dismissed, JobOver, Membership, grant, start_lighthouse
from roost._launch.plan import Plan
from roost.actor import Actor, UndeliverableMessage, endpoint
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
    """Runs the job's program, as one incarnation of one replica."""

    def __init__(self, plan: Plan, replica: int, incarnation: int, owner: ReplicaActor) -> None:
        self._plan = plan
        self._owner = owner
        self._has_worked = False
        self._completed = 0
        self._membership = Membership(
            run_id=plan.run_id,
            view_store=plan.view_store,
            token=process().core.token,
            report=self._report,
            replicas=plan.settings.replicas,
            replica=replica,
            incarnation=incarnation,
        )
        os.environ["ROOST_REPLICA"] = str(replica)
        if plan.program.quiet:
            plan.write_output_to(f"replica-{replica}")
        plan.announce("trainer", replica)

    @endpoint
    def run(self) -> None:
        member = self._membership
        grant(member)
        try:
            on_main_thread(self._run_program)
        except JobOver:
            self._owner.trainer_ended.broadcast(member.incarnation, Retired(member.replica, "late"))
        except BaseException as error:
            fault = self._fault_for(error)
            if self._plan.program.quiet:
                print(fault.cause, file=sys.stderr)
            self._owner.trainer_failed.broadcast(member.incarnation, fault)
        else:
            if member.participant is None:
                reason = f"replica {member.replica} ended without making a roost.ft.Replica"
                self._plan.controller.send(Halted(reason))
                return
            member.participant.leave(_LEAVE_TIMEOUT_SECONDS)
            retired = Retired(member.replica, "finished", self._completed)
            self._owner.trainer_ended.broadcast(member.incarnation, retired)

    def _run_program(self) -> None:
        import torch

        # The variable alone is capped at the number of cores, and must not depend on that.
        torch.set_num_threads(self._plan.settings.threads)
        try:
            self._plan.program.main()
        except SystemExit as request:
            if isinstance(request, JobOver) or request.code not in (None, 0):
                raise
        wind_down()  # While it is a member, so that a freeze is still noticed.

    def _fault_for(self, error: BaseException) -> Fault:
        member = self._membership
        kind, cause, origin = "exception", format_traceback(error), None
        if isinstance(error, Dismissed) and error._reason is not Reason.MISMATCH:
            kind, cause = error._reason.name.lower(), describe(error._reason)
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            origin = f"{type(error).__qualname__} at {place.filename}:{place.lineno}"
        return Fault(
            "trainer", member.replica, kind, cause, socket.gethostname(), member.position, origin
        )

    def _report(self, event: Event) -> None:
        self._plan.controller.send(event)
        if isinstance(event, Joined | Committed):
            self._completed = event.step
        if isinstance(event, Committed) and not self._has_worked:
            self._has_worked = True
            self._owner.trainer_worked.broadcast()


class LighthouseActor(JobMember):
    """Holds the lighthouse, which runs on a native thread, and passes on what it decides."""

    def __init__(self, plan: Plan, owner: JobActor) -> None:
        self._plan = plan
        self._owner = owner
        plan.announce("lighthouse")
        self._lighthouse = start_lighthouse(plan.view_store, process().core.token, plan.settings)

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
                elif event is not None and event is not Reason.JOB_OVER:
                    self._plan.controller.send(Halted(describe(event)))
        except RoostError as error:
            own_mesh.give_up.broadcast(error)

    def _evict(self, removal: Removal) -> None:
        cause = ": ".join(filter(None, [describe(removal.reason), removal.detail]))
        kind = removal.reason.name.lower()
        fault = Fault("trainer", removal.replica, kind, cause, socket.gethostname())
        self._owner.evict.broadcast(removal.replica, removal.incarnation, fault)


class Saboteur(Actor):
    """Carries out a drill from inside its victim, so that it can hit no other process."""

    def __init__(self, signal: int) -> None:
        os.kill(os.getpid(), signal)
