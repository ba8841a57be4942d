"""The lighthouse, and the steward that restarts it in place."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roost import _core
from roost._core import Pause, Reason, Removal, RoostError, describe
from roost._launch.plan import Plan
from roost._launch.reports import Evicted, Isolated, Listening, ToJobActor, Unfit
from roost._launch.site import Site
from roost._launch.staging.files import Depot, DepotRegister
from roost._launch.supervisors.base import (
    SUPERVISORS,
    Child,
    Headquarters,
    JobMember,
    Steward,
    fault_from,
    on_notice,
    own_host,
)
from roost._launch.supervisors.restarts import RestartBudget
from roost._launch.supervisors.trainer_actor import Saboteur
from roost._run.drills import Strike
from roost._run.events import Fault, Halted, Paused, Started, Unstored
from roost._run.membership import cause_of, start_lighthouse
from roost.actor import MeshFailure, endpoint
from roost.actor._runtime import process

if TYPE_CHECKING:
    from roost._launch.supervisors.replica_actor import ReplicaActor

_SILENCE_TIMEOUTS_TO_START = 4
_SILENCE_TIMEOUTS_IN_ISOLATION = 3
_CLAIM_AGAIN_SECONDS = 0.25
_REMINDER_SECONDS = 60
_MAX_REMINDERS = 60

# Its destructor would wait for threads that may be waiting for the GIL.
_kept_for_life: list[_core.Lighthouse] = []


class LighthouseActor(JobMember):
    """Holds the lighthouse, which runs on a native thread, and passes on what it decides."""

    def __init__(self, plan: Plan, site: Site, depot: Depot, owner: LighthouseKeeper) -> None:
        on_notice(lambda: None)  # The replicas need it in order to leave.
        self._owner = owner
        self._heard_few = False
        self._plan, self._site, self._depot = plan, site, depot
        self._lighthouse: _core.Lighthouse | None = None  # Until it has stored its claim.
        self._dead: dict[int, int] = {}
        self._unstored = ""  # Why.
        self._checks_unstored = 0
        owner.pass_on.broadcast(Started("lighthouse", site.hostname, os.getpid()))

    @endpoint
    def serve(self, own_mesh: LighthouseActor) -> None:
        try:
            lighthouse = self._lighthouse = self._claim()
        except _core.StoreRefuses as refusal:
            self._on_unstored(str(refusal))
            time.sleep(_CLAIM_AGAIN_SECONDS)
            own_mesh.serve.broadcast(own_mesh)
            return
        _kept_for_life.append(lighthouse)
        self._on_unstored("")
        self._report_deaths(self._dead)
        self._owner.pass_on.broadcast(Listening(lighthouse.term, lighthouse.address))
        threading.Thread(target=self._relay, args=(lighthouse, own_mesh), daemon=True).start()

    def _claim(self) -> _core.Lighthouse:
        settings, site, depot = self._plan.settings, self._site, self._depot
        # A detached job must not need its controller, at the price that this cannot move.
        is_remote = site.is_mirror and not settings.detach
        patience = _SILENCE_TIMEOUTS_IN_ISOLATION * settings.silence_timeout
        return start_lighthouse(
            DepotRegister(depot) if is_remote else site.folder.views,
            process().core.token,
            address="" if settings.is_local else site.listen,
            replicas=settings.replicas,
            min_replicas=settings.min_replicas,
            silence_timeout=settings.silence_timeout,
            hang_timeout=settings.hang_timeout,
            isolation_timeout=0 if settings.is_local else patience,
        )

    @endpoint
    def answer(self) -> None:
        self._remind_of_store()
        hears_few = self._lighthouse is not None and self._lighthouse.hears_few
        if hears_few and not self._heard_few:
            self._owner.pass_on.broadcast(Isolated())
        self._heard_few = hears_few

    @endpoint
    def give_up(self, error: RoostError) -> None:
        """Fails this actor, so that its owner hears the cause and starts a successor."""
        raise error

    @endpoint
    def report_deaths(self, incarnations: Mapping[int, int]) -> None:
        self._report_deaths(incarnations)

    def _report_deaths(self, incarnations: Mapping[int, int]) -> None:
        for replica, incarnation in incarnations.items():
            if self._lighthouse is None:
                self._dead[replica] = max(incarnation, self._dead.get(replica, 0))
            else:
                self._lighthouse.report_death(replica, incarnation)

    def _on_unstored(self, cause: str) -> None:
        if bool(cause) != bool(self._unstored):
            self._owner.pass_on.broadcast(Unstored(cause))
        self._unstored = cause

    def _remind_of_store(self) -> None:
        cause = self._unstored
        self._checks_unstored = self._checks_unstored + 1 if cause else 0
        reminders, rest = divmod(self._checks_unstored, self._plan.checks_in(_REMINDER_SECONDS))
        if reminders and not rest:
            is_over = reminders >= _MAX_REMINDERS
            reason = f"its run folder has refused to be written for an hour: {cause}"
            self._owner.pass_on.broadcast(Halted(reason) if is_over else Unstored(cause))

    def _relay(self, lighthouse: _core.Lighthouse, own_mesh: LighthouseActor) -> None:
        try:
            while True:
                event = lighthouse.next_event(3600)
                if isinstance(event, Removal):
                    if event.reason in (Reason.SILENT, Reason.HUNG, Reason.CUT_OFF):
                        self._evict(event)
                elif isinstance(event, Pause):
                    self._owner.pass_on.broadcast(Paused(event.replica, event.seconds))
                elif isinstance(event, str):
                    self._on_unstored(event)
                elif event is not None:
                    if event is not Reason.JOB_OVER:
                        self._owner.pass_on.broadcast(Halted(describe(event)))
                    self._owner.training_ended.broadcast()
        except RoostError as error:
            (self._owner if lighthouse.is_deposed else own_mesh).give_up.broadcast(error)

    def _evict(self, removal: Removal) -> None:
        cause = cause_of(removal.reason, removal.detail)
        kind = removal.reason.name.lower()
        fault = Fault("trainer", removal.replica, kind, cause, socket.gethostname())
        self._owner.pass_on.broadcast(Evicted(removal.replica, removal.incarnation, fault))


class LighthouseKeeper(Steward):
    _lighthouse: Child[LighthouseActor]

    def __init__(
        self, name: str, plan: Plan, headquarters: Headquarters, site: Site, dead: Mapping[int, int]
    ) -> None:
        super().__init__(name, plan, headquarters)
        self._keep_journal_at(site)
        self._site = site
        self._dead = dict(dead)  # The last incarnation of each replica that is known to be.
        self._budget = RestartBudget()
        self._starts = 0
        self._has_given_up = False
        self._listening = Listening(0, "")
        # Only in a detached job, where the controller may not be there to pass word on.
        self._replicas: Mapping[int, ReplicaActor] = {}
        self._dismissible: Sequence[Steward] = ()

    @endpoint
    def meet(self, replicas: Mapping[int, ReplicaActor], dismissible: Sequence[Steward]) -> None:
        self._replicas, self._dismissible = replicas, dismissible
        self._announce()

    @endpoint
    def pass_on(self, message: ToJobActor) -> None:
        self._tell(message)
        if isinstance(message, Listening):
            self._listening = max(message, self._listening)
            self._announce()
        elif isinstance(message, Evicted) and message.replica in self._replicas:
            replica = self._replicas[message.replica]
            replica.trainer_failed.broadcast(message.incarnation, message.fault)

    @endpoint
    def training_ended(self) -> None:
        for steward in self._dismissible:
            steward.job_ended.broadcast()

    @endpoint
    def report_death(self, replica: int, incarnation: int) -> None:
        self._dead[replica] = max(incarnation, self._dead.get(replica, 0))
        self._lighthouse.actor.report_deaths.broadcast({replica: incarnation})

    @endpoint
    def recovered(self) -> None:
        """A step has been committed since the last fault."""
        self._budget.reset()

    @endpoint
    def sabotage(self, strike: Strike) -> None:
        self._lighthouse.visit(Saboteur, strike)

    @endpoint
    def give_up(self, error: RoostError) -> None:
        """The lighthouse has moved, and one that started here would depose that in turn."""
        raise error

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._lighthouse.suffered(failure):
            self._restart(fault_from(failure, "lighthouse", None, self._site.hostname))
        return True

    def _announce(self) -> None:
        for replica in self._replicas.values():
            replica.find_lighthouse.broadcast(self._listening)

    def _begin(self) -> None:
        self._starts += 1
        arguments: tuple[Any, ...] = (
            self._plan,
            self._site,
            self._headquarters.depot,
            self._own_mesh,
        )
        self._lighthouse = Child(
            own_host(self._plan, despite_notice=True),
            f"lighthouse.{self._starts}",
            LighthouseActor,
            *arguments,
            preload=SUPERVISORS,
        )
        self._lighthouse.actor.serve.broadcast(self._lighthouse.actor)
        self._lighthouse.actor.report_deaths.broadcast(self._dead)

    def _tick(self) -> None:
        """Replaces a lighthouse that has frozen."""
        lighthouse, plan = self._lighthouse, self._plan
        lighthouse.check(lambda actor: actor.answer.call_one())  # A death is for __supervise__.
        allowed = 1 if lighthouse.has_answered else _SILENCE_TIMEOUTS_TO_START
        if lighthouse.unanswered >= allowed * plan.checks_in(plan.settings.silence_timeout):
            cause = "it did not answer within the silence timeout"
            self._restart(Fault("lighthouse", None, "silent", cause, self._site.hostname))

    def _restart(self, fault: Fault) -> None:
        if self._has_given_up:
            return
        self._tell(fault)
        self._lighthouse.stop()
        if self._lighthouse.was_stable():
            self._budget.reset()
        if (delay := self._budget.next_delay()) is None:
            self._has_given_up = True
            self._tell(Unfit("the lighthouse fails at every start"))
        else:
            time.sleep(delay)
            self._begin()
