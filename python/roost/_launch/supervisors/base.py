"""Stewards: the actors that a job's controller puts on its hosts, and that can do without it."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from roost import _core
from roost._launch.detach.journal import Entry, Journal
from roost._launch.plan import Plan
from roost._launch.reports import ToJobActor
from roost._launch.site import Site
from roost._run.events import Fault
from roost.actor import (
    Actor,
    Future,
    HostMesh,
    MeshFailure,
    SupervisionError,
    UndeliverableMessage,
    endpoint,
)
from roost.actor._main_thread import exit_now, on_main_thread
from roost.actor._runtime import process

if TYPE_CHECKING:
    from roost._launch.staging.files import Depot
    from roost._launch.supervisors.job_actor import JobActor

A = TypeVar("A", bound=Actor)

# All that supervises comes from one warm template.
SUPERVISORS = ("roost._launch.supervisors.job_actor",)

# An actor that lived this long did not fail for lack of a start.
_STABLE_SECONDS = 1.0


class JobMember(Actor):
    """Writes to others that may have died at any moment, which their supervisors see to."""

    def _handle_undeliverable_message(self, message: UndeliverableMessage) -> bool:
        return True


class Child(Generic[A]):
    """An actor in procs of its own. A copy can watch and stop it, from any process."""

    def __init__(
        self, hosts: HostMesh, name: str, cls: type[A], *args: Any, **options: Any
    ) -> None:
        self.name = name
        self._born = time.time()
        self._visitors = 0
        self._procs = hosts.spawn_procs(name=name, **options)
        self.actor = self._procs.spawn(name, cls, *args)
        self._answer: Future[Any] | None = None
        self.has_answered = False
        self.unanswered = 0
        """Checks in a row."""

    def suffered(self, failure: MeshFailure) -> bool:
        return failure.mesh_name == self.name

    def was_stable(self) -> bool:
        return time.time() - self._born > _STABLE_SECONDS

    def check(self, ask: Callable[[A], Future[Any]]) -> SupervisionError | None:
        """Asks again if the last question has been answered. Gives the error if it never will."""
        try:
            if self._answer is not None:
                self._answer.get(timeout=0)
                self.has_answered = True
        except SupervisionError as error:
            return error
        except TimeoutError:
            self.unanswered += 1
        else:
            self._answer, self.unanswered = ask(self.actor), 0
        return None

    def visit(self, cls: type[Actor], *args: Any) -> None:
        """Runs an actor's constructor beside the child, which may be busy."""
        self._visitors += 1
        self._procs.spawn(f"{self.name}-visitor-{self._visitors}", cls, *args)

    def stop(self, timeout: float = 0) -> Future[None]:
        return self._procs.stop(timeout=timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_answer": None, "unanswered": 0}


def job_mesh(
    plan: Plan, addresses: Sequence[str], detached: bool = False, despite_notice: bool = False
) -> HostMesh:
    """Whoever spawns on it, like procs come from one template."""
    mesh = HostMesh(addresses, _core.Region.whole(["hosts"], [len(addresses)]))
    mesh._as_worker = plan.settings.detach or not plan.settings.is_local
    mesh._detached, mesh._despite_notice = detached, despite_notice
    return mesh


def own_host(plan: Plan, despite_notice: bool = False) -> HostMesh:
    return job_mesh(plan, [process().core.host], despite_notice=despite_notice)


def fault_from(failure: MeshFailure, role: str, replica: int | None, host: str) -> Fault:
    kind = "crash" if failure.proc_died else "exception"
    rank = failure.rank if role == "trainer" else None
    return Fault(role, replica, kind, failure.cause, host, rank=rank)


def repeat(call: Callable[[], Future[None]], seconds: float) -> None:
    """Calls an endpoint now and then, each time after the last has returned, until it is gone."""

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # The actor, or the whole runtime, has ended.
            while True:
                time.sleep(seconds)
                call().get()

    threading.Thread(target=run, name="roost-clock", daemon=True).start()


def on_notice(action: Callable[[], None]) -> None:
    """The host agent passes its notice on as SIGTERM."""
    on_main_thread(lambda: signal.signal(signal.SIGTERM, lambda number, frame: action()))
    on_main_thread(take_sighup_for_sigterm)


def take_sighup_for_sigterm() -> None:
    """On the main thread. Under nohup it stays ignored."""
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda number, frame: signal.raise_signal(signal.SIGTERM))


@dataclass(frozen=True)
class Headquarters:
    """The actors in the controller."""

    job: JobActor
    depot: Depot


class Steward(JobMember):
    def __init__(self, name: str, plan: Plan, headquarters: Headquarters) -> None:
        self._name = name
        self._plan = plan
        self._headquarters = headquarters
        self._journal: Journal | None = None
        self._stamp = 0.0
        self._checks_alone = 0
        self._may_end = False
        self._has_notice = False
        on_notice(self._on_notice)

    @endpoint
    def start(self, own_mesh: Any) -> None:
        self._own_mesh = own_mesh
        repeat(own_mesh.tick.call_one, self._plan.check_seconds)
        self._begin()

    @endpoint
    def tick(self) -> None:
        self._checks_alone += 1
        # Its host ends with its last proc, and so goes back to the scheduler.
        if self._may_end and self._checks_alone > self._plan.checks_in(
            self._plan.settings.host_timeout
        ):
            exit_now(0)
        self._tick()

    @endpoint
    def answer(self) -> None:
        self._checks_alone = 0

    @endpoint
    def adopt(self, headquarters: Headquarters) -> None:
        self._headquarters, self._checks_alone = headquarters, 0
        if self._journal is not None:
            self._journal.seal()
        self._on_adopted()

    @endpoint
    def forget_until(self, stamp: float) -> None:
        if self._journal is not None:
            self._journal.forget_until(stamp)

    @endpoint
    def job_ended(self) -> None:
        """All that a later controller needs is in the run folder."""
        self._may_end, self._checks_alone = True, 0

    def _begin(self) -> None:
        pass

    def _tick(self) -> None:
        pass

    def _on_adopted(self) -> None:
        pass

    def _on_notice(self) -> None:
        """On the main thread."""
        self._has_notice = True

    def _knows_of_notice(self) -> bool:
        """A signal that has come to another thread does not wake the main one, and this does."""
        on_main_thread(lambda: None)
        return self._has_notice

    def _keep_journal_at(self, site: Site) -> None:
        if self._plan.settings.detach:
            self._journal = Journal(site.folder.journals, self._name)

    def _tell(self, message: ToJobActor) -> None:
        self._stamp = max(time.time(), math.nextafter(self._stamp, math.inf))
        entry = Entry(self._stamp, self._name, message)
        if self._journal is not None:
            self._journal.append(entry)
        self._headquarters.job.hear.broadcast(entry)
