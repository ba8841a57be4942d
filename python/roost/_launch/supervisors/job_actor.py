"""The top of a job's supervision tree, in the controller.

It owns the stewards: a HostActor on each host, the LighthouseKeeper, and the ReplicaActors. Those
two kinds own the lighthouse and the trainers, and restart them in place.
"""

from __future__ import annotations

import contextlib
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from roost._common.private_files import load_pickle
from roost._launch.detach.journal import Entry, read_journals
from roost._launch.plan import Plan
from roost._launch.reports import (
    CaughtUp,
    Evicted,
    Isolated,
    Leaving,
    Listening,
    Noticed,
    OutOfTouch,
    Ready,
    Receipt,
    Stopped,
    ToController,
    ToJobActor,
    Unfit,
    Writing,
)
from roost._launch.staging.files import COPY_ERRORS, Courier, Depot, fetch
from roost._launch.supervisors.base import Headquarters, JobMember, fault_from, repeat
from roost._launch.supervisors.deployment import Deployment, Outpost, Post
from roost._launch.supervisors.handover import Handover
from roost._launch.supervisors.host_actor import TIDYING_SECONDS
from roost._launch.supervisors.ladder import Ladder
from roost._launch.supervisors.restarts import RestartBudget
from roost._run.drills import Strike
from roost._run.events import (
    Checkpointed,
    CheckpointTrouble,
    Committed,
    Fault,
    Measured,
    Resumed,
    Retired,
    Started,
    Weighed,
)
from roost.actor import Future, MeshFailure, Port, endpoint, this_proc
from roost.actor._workers import Host

Stamped = tuple[float | None, ToController]
"""With the time of a message that a later controller may hear again."""

# These are true whoever tells them, also a steward that has been replaced.
_FACTS = (Committed, Measured, Weighed, Checkpointed, CheckpointTrouble, Resumed)
_FAULTS_OF_MACHINES = ("crash", "silent", "hung", "cut_off", "diverged", "gpu")
_LEAST_PATIENCE_SECONDS = 30  # A steward waits for some things itself.
_PATIENCE_AT_START_SECONDS = 600
_RECEIPT_SECONDS = 10
_ROLL_CALL_SECONDS = 3
_SILENT_SUPERVISOR_SECONDS = 10
_KILL_SECONDS = 2
_END_SECONDS = _KILL_SECONDS + TIDYING_SECONDS
COPY_SECONDS = 3600


class JobActor(JobMember):
    _job: Deployment
    _ladder: Ladder

    def __init__(self, plan: Plan, controller: Port[Stamped]) -> None:
        self._plan = plan
        self._controller = controller
        self._budgets: dict[int | None, RestartBudget] = defaultdict(RestartBudget)
        self._stamps: dict[str, float] = {}
        self._at_courier: Counter[str] = Counter()  # Entries, by their sources.
        self._drilled: set[int] = set()
        self._handover = Handover()
        self._finishing: dict[int, int] = {}  # The last check at which each replica was writing.
        self._is_halting = False
        self._checks = 0
        self._is_done = False

    @endpoint
    def start(self, own_mesh: JobActor, hosts: Sequence[Host] | None) -> None:
        """Without hosts, on the controller's own machine."""
        self._take_charge(own_mesh, Deployment(self._plan))
        if hosts is None:
            self._job.add_own_machine()
        for host in hosts or ():
            self._job.add_host(host, hosts or ())
        self._ladder.settle()

    @endpoint
    def adopt(self, own_mesh: JobActor, absent: Mapping[str, str]) -> None:
        """Takes over a detached job. `absent` has the cause for each host that was not reached."""
        job: Deployment = load_pickle(self._plan.folder.deployment_file)
        self._take_charge(own_mesh, job)
        answers = {
            name: post.child.actor.adopt.call_one(job.headquarters)
            for name, post in job.posts.items()
            if post.outpost.host.address not in absent
        }
        deadline = time.monotonic() + max(self._plan.settings.host_timeout, _LEAST_PATIENCE_SECONDS)
        gone = {name: _trouble_with(answer, deadline) for name, answer in answers.items()}
        for retired in job.retired.values():
            self._tell(retired, is_news=False)
        for replica in job.placement.waiting:
            self._tell(Retired(replica, "displaced"), is_news=False)
        self._replay_journals(gone)
        self._tell(CaughtUp())
        if any(retired.how == "finished" for retired in job.retired.values()):
            self._is_done = all(gone.values())  # The stewards have ended with their job.
        for replica in job.replicas if self._is_done else ():
            self._tell(Retired(replica, "late"))
        for post in sorted(job.posts.values(), key=lambda post: post.role != "host"):
            cause = absent.get(post.outpost.host.address) or gone.get(post.child.name)
            if cause is not None and post.child.name in job.posts and not self._is_done:
                self._replace(
                    post, Fault(post.role, post.replica, "crash", cause, post.outpost.hostname)
                )
        self._ladder.settle()

    @endpoint
    def hear(self, entry: Entry) -> None:
        self._hear(entry)

    @endpoint
    def is_another_leaving(self, replica: int) -> bool:
        leaving = {*self._on_closing_hosts(), *self._handover.writers, *self._handover.waiting}
        return bool((leaving | set(self._still_finishing())) - {replica})

    @endpoint
    def hear_brought(self, entry: Entry) -> None:
        self._at_courier[entry.source] -= 1
        self._act_on(entry)

    @endpoint
    def host_found(self, host: Host) -> None:
        if host.address not in self._job.outposts and not self._is_done:
            self._job.add_host(host)
            self._job.publish()

    @endpoint
    def host_gone(self, host: Host, cause: str) -> None:
        if (outpost := self._job.outposts.get(host.address)) is not None and not self._is_done:
            self._ladder.lose(outpost, cause)
            self._ladder.settle()

    @endpoint
    def add_replica(self, replica: int) -> None:
        self._job.placement.waiting.append(replica)
        self._ladder.settle()

    @endpoint
    def wind_down(self) -> None:
        self._job.is_winding_down = True
        for child in self._job.replicas.values():
            child.actor.wind_down.broadcast()

    @endpoint
    def halt(self) -> None:
        """Ends the training where it is. Tells Stopped once no checkpoint is under way."""
        self._finishing = dict.fromkeys(self._job.replicas, self._checks)
        self._is_done = self._is_halting = True
        self._job.stop_keeper()  # So that nothing more is committed, and no `once` begins.
        for child in self._job.replicas.values():
            child.actor.halt.broadcast()
        self._check_halt()

    @endpoint
    def ask_for_stacks(self, replicas: Sequence[int]) -> None:
        for replica in self._job.replicas.keys() & replicas:
            self._job.replicas[replica].actor.tell_stacks.broadcast()

    @endpoint
    def recovered(self) -> None:
        """A step has been committed since the last fault."""
        if self._job.keeper is not None:
            self._job.keeper.child.actor.recovered.broadcast()

    @endpoint
    def strike(self, strike: Strike) -> None:
        if strike.replica in self._job.replicas and strike.replica is not None:
            self._drilled.add(strike.replica)
            self._job.replicas[strike.replica].actor.sabotage.broadcast(strike)
        elif strike.replica is None and self._job.keeper is not None:
            self._job.keeper.child.actor.sabotage.broadcast(strike)

    @endpoint
    def confirm(self, receipt: Receipt) -> None:
        for name, stamp in receipt.stamps.items():
            if name in self._job.posts:
                self._job.posts[name].child.actor.forget_until.broadcast(stamp)

    @endpoint
    def check(self) -> None:
        plan = self._plan
        for post in list(self._job.posts.values()):
            child, cause = post.child, "it has stopped answering"
            if self._is_done or child.name not in self._job.posts:
                continue
            # Of an adopted steward's end, this is the only word.
            error = child.check(lambda actor: actor.answer.call_one())
            patience = max(2 * plan.settings.host_timeout, _LEAST_PATIENCE_SECONDS)
            limit = plan.checks_in(patience if child.has_answered else _PATIENCE_AT_START_SECONDS)
            if error is not None or child.unanswered > limit:
                kind, cause = ("silent", cause) if error is None else ("crash", _cause_in(error))
                self._on_loss(
                    post, Fault(post.role, post.replica, kind, cause, post.outpost.hostname)
                )
        self._checks += 1
        for replica, child in self._job.replicas.items() if self._is_halting else ():
            if child.check(lambda actor: actor.answer.call_one()) is not None:
                self._finishing.pop(replica, None)
        self._check_halt()
        if self._is_done:
            return
        self._ladder.check()
        self._let_leavers_go()
        if plan.settings.detach and self._checks % plan.checks_in(_RECEIPT_SECONDS) == 0:
            told = {name: at for name, at in self._stamps.items() if not self._at_courier[name]}
            self._tell(Receipt(told))

    @endpoint
    def finish(self) -> str:
        """Says why results are missing from the run folder, if any are."""
        self._is_done = True
        # A mirror goes with its steward.
        has_finished = any(each.how == "finished" for each in self._job.retired.values())
        mirrors = [
            (outpost.steward.actor, outpost.site.folder)
            for outpost in self._job.outposts.values()
            if outpost.steward and outpost.site and outpost.site.is_mirror and has_finished
        ]
        copying = self._courier.conclude.call_one(mirrors)
        missing = _trouble_with(copying, time.monotonic() + COPY_SECONDS) or copying.get()
        began = time.monotonic()
        # Guests first, since one that still writes would bring a removed mirror back.
        for ending in (guests := self._job.stop_guests()):
            _trouble_with(ending, began + _KILL_SECONDS)
        for ending in (*self._job.stop_hosts(), *guests):
            _trouble_with(ending, began + _END_SECONDS)
        return missing

    def __supervise__(self, failure: MeshFailure) -> bool:
        if failure.mesh_name in ("depot", "courier"):
            return False
        if (post := self._job.posts.get(failure.mesh_name)) is not None and not self._is_done:
            self._on_loss(post, fault_from(failure, post.role, post.replica, post.outpost.hostname))
        return True

    def _take_charge(self, own_mesh: JobActor, job: Deployment) -> None:
        self._job, self._ladder = job, Ladder(self._plan, job, self._tell)
        job.headquarters = Headquarters(own_mesh, this_proc().spawn("depot", Depot, self._plan))
        self._courier = this_proc().spawn("courier", Courier, self._plan, own_mesh)
        repeat(own_mesh.check.call_one, self._plan.check_seconds)

    def _tell(
        self, message: ToController, stamp: float | None = None, is_news: bool = True
    ) -> None:
        self._handover.hear(message, time.monotonic())
        self._controller.send((stamp if is_news else 0.0, message))

    def _on_closing_hosts(self) -> list[int]:
        closing = [address for address, outpost in self._job.outposts.items() if outpost.closing]
        return [guest for address in closing for guest in self._job.placement.guests(address)]

    def _let_leavers_go(self) -> None:
        job = self._job
        if self._handover.waiting:
            doomed = job.replicas if job.is_winding_down else self._on_closing_hosts()
            for replica, must_write in self._handover.decide(doomed, time.monotonic()).items():
                job.replicas[replica].actor.let_go.broadcast(must_write)

    def _still_finishing(self) -> list[int]:
        oldest = self._checks - self._plan.checks_in(_SILENT_SUPERVISOR_SECONDS)
        return [replica for replica, check in self._finishing.items() if check > oldest]

    def _check_halt(self) -> None:
        if self._is_halting and not self._still_finishing() and not self._at_courier.total():
            self._is_halting = False
            self._tell(Stopped())

    def _replay_journals(self, gone: Mapping[str, str | None]) -> None:
        folder = self._plan.folder
        for outpost in self._job.outposts.values():
            site, steward = outpost.site, outpost.steward
            if site and site.is_mirror and steward and gone.get(steward.name, "absent") is None:
                shutil.rmtree(copy := folder.journals / steward.name, ignore_errors=True)
                with contextlib.suppress(*COPY_ERRORS):
                    fetch(steward.actor, site.folder.journals, copy, folder.work)
        for entry in read_journals(folder.journals):
            self._hear(entry)

    def _hear(self, entry: Entry) -> None:
        if entry.stamp <= self._stamps.get(entry.source, 0):
            return  # It was in a journal too.
        if self._is_done and not self._is_halting:
            return
        self._stamps[entry.source] = entry.stamp
        post = self._job.posts.get(entry.source)
        site, steward = (post.outpost.site, post.outpost.steward) if post else (None, None)
        if (
            site
            and steward
            and site.is_mirror
            and isinstance(entry.message, Checkpointed | Retired)
        ):
            self._at_courier[entry.source] += 1
            self._courier.bring.broadcast(entry, steward.actor, site.folder)
        else:
            self._act_on(entry)

    def _act_on(self, entry: Entry) -> None:
        job, ladder, message = self._job, self._ladder, entry.message
        stamp = entry.stamp if self._plan.settings.detach else None
        post = job.posts.get(entry.source)
        if isinstance(message, _FACTS):
            if isinstance(message, Committed) and message.reporter in message.replicas:
                ladder.on_work(message.reporter)
                self._budgets.pop(message.reporter, None)
                self._budgets.pop(None, None)
            self._tell(message, stamp)
        elif post is not None:
            self._watch_writers(message, stamp)
            if not self._is_done:
                self._recover(post, entry, stamp)
        self._let_leavers_go()
        self._check_halt()

    def _watch_writers(self, message: ToJobActor, stamp: float | None) -> None:
        match message:
            case Writing(replica, is_news):
                self._finishing[replica] = self._checks
                if is_news:
                    self._tell(message, stamp)
            case Retired(replica):
                self._finishing.pop(replica, None)
            case Started(replica=int(replica)) if not self._is_halting:
                self._finishing.pop(replica, None)

    def _recover(self, post: Post, entry: Entry, stamp: float | None) -> None:
        job, ladder, message = self._job, self._ladder, entry.message
        if isinstance(message, Leaving):
            self._handover.hear(message, time.monotonic())
        elif isinstance(message, Unfit) and post.role != "host":
            self._give_up_on(post, message.reason)
        elif isinstance(message, Isolated):
            ladder.on_isolated(post)
            ladder.settle()
        elif isinstance(message, Ready | Unfit | Noticed):
            self._on_host_news(post.outpost, message, stamp)
        elif isinstance(message, Listening):
            job.find_lighthouse(message)
            job.publish()
        elif isinstance(message, Evicted):
            if (replica := job.replicas.get(message.replica)) is not None:
                replica.actor.trainer_failed.broadcast(message.incarnation, message.fault)
        elif isinstance(message, Retired):
            self._tell(ladder.on_retired(message), stamp)
            ladder.settle()
        elif not isinstance(message, Writing):
            self._tell(message, stamp)
            if isinstance(message, Fault) and message.replica is not None:
                self._count(message, message.replica, entry.stamp)

    def _on_host_news(
        self, outpost: Outpost, news: Ready | Unfit | Noticed, stamp: float | None
    ) -> None:
        if isinstance(news, Noticed):
            self._ladder.close(outpost, "notice")
        elif isinstance(news, Unfit):
            self._ladder.lose(outpost, news.reason, "unfit")
        elif outpost.site is None:
            outpost.site = news.site
            self._tell(Started("host", news.site.hostname, news.agent_pid), stamp)
            self._ladder.on_ready(outpost)
            if not (self._job.has_begun or all(o.site for o in self._job.outposts.values())):
                return  # Not worth publishing, since a new controller is told again.
        self._ladder.settle()

    def _count(self, fault: Fault, replica: int, now: float) -> None:
        self._job.restarts[replica] += 1
        if replica in self._drilled:
            self._drilled.remove(replica)
            return
        if fault.gpu is not None:
            self._ladder.on_gpu_fault(fault, replica, now)
        if fault.kind in _FAULTS_OF_MACHINES:
            self._ladder.on_fault(fault, now)

    def _on_loss(self, post: Post, fault: Fault) -> None:
        steward = post.outpost.steward
        if post.role != "host" and steward is not None:
            # The stewards of a lost host fail in any order.
            with contextlib.suppress(TimeoutError):
                if steward.actor.answer.call_one().exception(timeout=0) is not None:
                    post = self._job.posts[steward.name]
        if not post.outpost.closing and self._is_out_of_touch(post):
            self._is_done = True
            self._tell(OutOfTouch())
            return
        self._replace(post, fault)
        self._ladder.settle()

    def _is_out_of_touch(self, lost: Post) -> bool:
        if not self._plan.settings.detach or lost.outpost.site is None:
            return False
        hosts = (post for post in self._job.posts.values() if post.role == "host")
        answers = [post.child.actor.answer.call_one() for post in hosts]
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        return all(_trouble_with(answer, deadline) is not None for answer in answers)

    def _replace(self, post: Post, fault: Fault) -> None:
        job = self._job
        if post.role == "host":
            self._ladder.lose(post.outpost, fault.cause)
            return
        self._tell(fault)
        if post.replica is not None and (post.outpost.closing or job.is_winding_down):
            self._tell(self._ladder.on_retired(Retired(post.replica, "left")))
            return
        if (delay := self._budgets[post.replica].next_delay()) is None:
            self._give_up_on(post, f"the {fault.role} fails at every start")
        elif post.replica is None:
            job.stop_keeper()
            time.sleep(delay)
        else:
            job.stop_replica(post.replica, is_dead=True)
            time.sleep(delay)
            job.start_replica(post.replica)

    def _give_up_on(self, post: Post, reason: str) -> None:
        self._budgets.pop(post.replica, None)
        self._is_done = not self._ladder.on_hopeless(post, reason)
        self._ladder.settle()


def _trouble_with(answer: Future[Any], deadline: float) -> str | None:
    try:
        error = answer.exception(timeout=max(deadline - time.monotonic(), 0))
    except TimeoutError:
        return "it does not answer"
    return None if error is None else _cause_in(error)


def _cause_in(error: BaseException) -> str:
    return str(error).partition("of the call: ")[2] or str(error)
