"""The lighthouse, and the supervisor that restarts it in place."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import cast

from roost import _core
from roost._core import Cause, LighthousePolicy, Pause, Reason, Removal, RoostError, describe
from roost._launch.plan import Plan
from roost._launch.reports import Evicted, Isolated, Listening, Report, TrainerDied, Unfit
from roost._launch.site import HostInfo
from roost._launch.supervisors.base import (
    ControllerActors,
    JobMember,
    Supervisor,
    call_later,
    cause_of_failure,
    on_notice,
)
from roost._launch.supervisors.child import SUPERVISOR_MODULES, Child, host_mesh
from roost._launch.supervisors.trainer import DrillRunner
from roost._run.drills import Drill
from roost._run.events import Fault, Halted, Paused, Started, StoreUnwritable
from roost._run.membership import cause_of, start_lighthouse
from roost._run.remote_store import StoreServer
from roost._run.run_folder import VIEWS
from roost.actor import MeshFailure, SupervisionError, endpoint
from roost.actor._runtime import process

_SILENCE_TIMEOUTS_IN_ISOLATION = 3
_CLAIM_AGAIN_SECONDS = 0.25
_REMINDER_SECONDS = 60
_MAX_REMINDERS = 60

# Its destructor would wait for threads that may be waiting for the GIL.
_kept_for_life: list[_core.Lighthouse] = []


class LighthouseActor(JobMember):
    """Holds the lighthouse, which runs on a native thread, and passes on what it decides."""

    def __init__(
        self, plan: Plan, host: HostInfo, views: StoreServer, owner: LighthouseSupervisor
    ) -> None:
        on_notice(lambda: None)  # The replicas need it in order to leave.
        self._plan, self._host, self._owner = plan, host, owner
        store = host.open_store(plan, lambda: views)
        # A detached job must not need its controller, at the price that this may be unable to move.
        self._store = store.local if plan.settings.detach else store
        self._lighthouse: _core.Lighthouse | None = None  # Until it has stored its claim.
        self._dead: dict[int, int] = {}
        self._was_isolated = False
        self._why_unwritable = ""
        self._ticks_unwritable = 0
        self._report(Started("lighthouse", host.name, os.getpid()))

    @endpoint
    def serve(self, own_mesh: LighthouseActor) -> None:
        settings = self._plan.settings
        patience = _SILENCE_TIMEOUTS_IN_ISOLATION * settings.silence_timeout
        try:
            lighthouse = self._lighthouse = start_lighthouse(
                self._store,
                VIEWS,
                process().core.token,
                address="" if settings.is_local else self._host.listen,
                replicas=settings.replicas,
                min_replicas=settings.min_replicas,
                silence_timeout=settings.silence_timeout,
                hang_timeout=settings.hang_timeout,
                isolation_timeout=0 if settings.is_local else patience,
            )
        except _core.StoreUnwritable as refusal:
            self._on_unwritable(str(refusal))
            call_later(_CLAIM_AGAIN_SECONDS, lambda: own_mesh.serve.broadcast(own_mesh))
            return
        _kept_for_life.append(lighthouse)
        self._on_unwritable("")
        self._report_deaths(self._dead)
        self._report(Listening(lighthouse.term, lighthouse.address))
        threading.Thread(target=self._relay, args=(lighthouse, own_mesh), daemon=True).start()

    @endpoint
    def ping(self, logged: object = None) -> None:
        self._remind_of_store()
        may_be_isolated = self._lighthouse is not None and self._lighthouse.may_be_isolated
        if may_be_isolated and not self._was_isolated:
            self._report(Isolated())
        self._was_isolated = may_be_isolated

    @endpoint
    def fail(self, error: RoostError) -> None:
        """So that its supervisor hears the cause, and starts a successor."""
        raise error

    @endpoint
    def report_deaths(self, incarnations: Mapping[int, int]) -> None:
        self._report_deaths(incarnations)

    def _report(self, report: Report) -> None:
        self._owner.receive.broadcast(report)

    def _report_deaths(self, incarnations: Mapping[int, int]) -> None:
        for replica, incarnation in incarnations.items():
            if self._lighthouse is None:
                self._dead[replica] = max(incarnation, self._dead.get(replica, 0))
            else:
                self._lighthouse.report_death(replica, incarnation)

    def _on_unwritable(self, why: str) -> None:
        if bool(why) != bool(self._why_unwritable):
            self._report(StoreUnwritable(why))
        self._why_unwritable = why

    def _remind_of_store(self) -> None:
        why = self._why_unwritable
        self._ticks_unwritable = self._ticks_unwritable + 1 if why else 0
        reminders, rest = divmod(self._ticks_unwritable, self._plan.ticks_in(_REMINDER_SECONDS))
        if reminders and not rest:
            reason = f"its run folder has refused to be written for an hour: {why}"
            self._report(Halted(reason) if reminders >= _MAX_REMINDERS else StoreUnwritable(why))

    def _relay(self, lighthouse: _core.Lighthouse, own_mesh: LighthouseActor) -> None:
        try:
            while True:
                match event := lighthouse.next_event(3600):
                    case Removal(reason=Reason.SILENT | Reason.HUNG | Reason.CUT_OFF):
                        kind, why = Cause[event.reason.name], cause_of(event.reason, event.detail)
                        fault = Fault("trainer", event.replica, kind, why, socket.gethostname())
                        self._report(Evicted(event.replica, event.incarnation, fault))
                    case Pause():
                        self._report(Paused(event.replica, event.seconds))
                    case str():
                        self._on_unwritable(event)
                    case Reason():
                        if event is not Reason.JOB_OVER:
                            self._report(Halted(describe(event)))
                        self._owner.on_training_ended.broadcast()
        except RoostError as error:
            (self._owner if lighthouse.is_deposed else own_mesh).fail.broadcast(error)


class LighthouseSupervisor(Supervisor):
    def __init__(
        self,
        supervisor_id: int,
        plan: Plan,
        controller: ControllerActors,
        host: HostInfo,
        dead: Mapping[int, int],
    ) -> None:
        super().__init__(supervisor_id, plan, controller)
        self._keep_journal_on(host)
        self._host = host
        self._policy = LighthousePolicy(plan.recovery_settings())
        self._lighthouse: Child[LighthouseActor] | None = None
        self._starts = 0
        self._dead = dict(dead)  # The last incarnation of each replica that is known to be.
        self._listening = Listening()
        # Only in a detached job, where the controller may not be there to pass word on.
        self._replicas: Mapping[int, Supervisor] = {}
        self._ending_with_job: Sequence[Supervisor] = ()

    @endpoint
    def meet(self, replicas: Mapping[int, Supervisor], ending: Sequence[Supervisor]) -> None:
        """The second are those that may end once the training has."""
        self._replicas, self._ending_with_job = replicas, ending
        self._announce()

    @endpoint
    def on_training_ended(self) -> None:
        for supervisor in self._ending_with_job:
            supervisor.allow_end.broadcast()

    @endpoint
    def on_progress(self) -> None:
        self._policy.on_progress()

    @endpoint
    def run_drill(self, drill: Drill) -> None:
        if self._lighthouse is not None:
            self._lighthouse.run_beside(DrillRunner, drill)

    @endpoint
    def fail(self, error: RoostError) -> None:
        """The lighthouse has moved, and one that started here would depose that in turn."""
        raise error

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._lighthouse is not None and self._lighthouse.has_failed_in(failure):
            self._report_fault(cause_of_failure(failure), failure.cause)
            self._policy.on_fault()
            self._act()
        return True

    def _receive(self, message: object) -> None:
        if isinstance(message, TrainerDied):
            replica, incarnation = message.replica, message.incarnation
            self._dead[replica] = max(incarnation, self._dead.get(replica, 0))
            if self._lighthouse is not None:
                self._lighthouse.actor.report_deaths.broadcast({replica: incarnation})
            return
        self._report(cast(Report, message))
        if isinstance(message, Listening):
            self._listening = max(message, self._listening)
            self._announce()
        elif isinstance(message, Evicted) and message.replica in self._replicas:
            self._replicas[message.replica].receive.broadcast(message)

    def _tick(self) -> None:
        with contextlib.suppress(SupervisionError):  # A death is for __supervise__.
            if self._lighthouse and self._lighthouse.poll(lambda actor: actor.ping.call_one()):
                self._policy.on_answer()
        self._policy.tick()

    def _carry_out_actions(self) -> None:
        for action in self._policy.take_actions():
            match action:
                case LighthousePolicy.Start():
                    self._start_lighthouse()
                case LighthousePolicy.Stop() if self._lighthouse is not None:
                    self._lighthouse.stop()
                    self._lighthouse = None
                case LighthousePolicy.GiveUp():
                    self._report(Unfit("the lighthouse fails at every start"))
                case _core.Timeout():
                    self._report_fault(action.cause, action.detail)
                case _core.Wake():
                    call_later(action.seconds, self._own_mesh.wake.call_one)

    def _start_lighthouse(self) -> None:
        self._starts += 1
        self._lighthouse = child = Child.spawn(
            host_mesh(self._plan, [process().core.host], despite_notice=True),
            f"lighthouse.{self._starts}",
            LighthouseActor,
            *(self._plan, self._host, self._controller.views, self._own_mesh),
            preload=SUPERVISOR_MODULES,
        )
        child.actor.serve.broadcast(child.actor)
        child.actor.report_deaths.broadcast(self._dead)

    def _report_fault(self, kind: Cause, cause: str) -> None:
        self._report(Fault("lighthouse", None, kind, cause, self._host.name))

    def _announce(self) -> None:
        for replica in self._replicas.values():
            replica.receive.broadcast(self._listening)
