"""Recovery beyond one host: where replicas and the lighthouse go, as hosts come and go."""

from __future__ import annotations

import ipaddress
from collections import Counter
from collections.abc import Callable
from typing import Literal

from roost._launch.plan import Plan
from roost._launch.reports import Evacuated, Released, ToController
from roost._launch.supervisors.deployment import Deployment, Outpost, Post
from roost._run.events import Fault, GpuSetAside, Halted, HostNews, Placed, Retired, Stranded

# A replica that never gets to work on this many hosts is itself at fault.
_MAX_HOSTS_IN_VAIN = 3
# A scheduler's notices to several hosts come at about the same time, but not in one.
_CHECKS_FOR_FURTHER_NOTICES = 2
_NO_STORE = (
    "the lighthouse cannot move, since the job is detached and its hosts share no run folder"
)


class Ladder:
    """After any of its calls, settle() acts on what has changed."""

    def __init__(
        self, plan: Plan, deployment: Deployment, tell: Callable[[ToController], None]
    ) -> None:
        self._plan, self._settings = plan, plan.settings
        self._job = deployment
        self._placement = deployment.placement
        self._tell = tell
        self._hosts_in_vain: Counter[int | None] = Counter()  # None is for the lighthouse.
        self._has_fled_isolation = False

    def settle(self) -> None:
        job = self._job
        if job.has_begun or self._begin():
            self._place_lighthouse()
            self._release_closed_hosts()
            if job.keeper is not None and not job.is_winding_down:
                for replica in self._placement.place():
                    hosts = [job.outposts[each].hostname for each in self._placement.homes[replica]]
                    self._tell(Placed(replica, hosts))
                    job.start_replica(replica)
                job.warm_spares()
        job.publish()

    def on_ready(self, outpost: Outpost) -> None:
        if self._job.has_begun and outpost.closing is None:
            self._open(outpost)

    def on_work(self, replica: int) -> None:
        self._hosts_in_vain.pop(replica, None)
        self._hosts_in_vain.pop(None, None)
        self._has_fled_isolation = False

    def on_hopeless(self, post: Post, reason: str) -> bool:
        """What it runs keeps failing on that host. Returns whether another is worth a try."""
        self._hosts_in_vain[post.replica] += 1
        if len(self._job.outposts) == 1 or self._hosts_in_vain[post.replica] >= _MAX_HOSTS_IN_VAIN:
            self._tell(Halted(reason))
            return False
        self.lose(post.outpost, reason, "unfit")
        return True

    def on_isolated(self, keeper: Post) -> None:
        """If the replicas' hosts answer here, the lighthouse's is to blame. It moves only once."""
        job, outpost = self._job, keeper.outpost
        homes = [job.outposts[home[0]] for home in self._placement.homes.values()]
        answering = sum(home is not outpost and home.unanswered <= 1 for home in homes)
        if self._has_fled_isolation or job.store_keeper or 2 * answering <= len(homes):
            return
        self._has_fled_isolation = outpost.was_isolated = True
        self._move_lighthouse(keeper, "it does not hear most of the replicas")

    def on_fault(self, fault: Fault, now: float) -> None:
        """Of a kind that the machine may be to blame for."""
        homes = self._placement.homes.get(-1 if fault.replica is None else fault.replica, [])
        if not homes or (len(homes) > 1 and fault.rank is None):
            return
        address = homes[(fault.rank or 0) // self._settings.ranks_per_host]
        if self._placement.keeps_failing(address, now) and self._placement.could_do_without(
            address
        ):
            self.close(self._job.outposts[address], "set_aside")

    def on_gpu_fault(self, fault: Fault, replica: int, now: float) -> None:
        """At the second, the replica moves to other GPUs if there are any."""
        placement = self._placement
        if placement.is_in_bad_slot(replica) or not placement.gpus_keep_failing(replica, now):
            return
        address = placement.homes[replica][(fault.rank or 0) // self._settings.ranks_per_host]
        if not placement.has_other_slots(address):
            if placement.could_do_without(address):
                self.close(self._job.outposts[address], "set_aside")
        elif placement.give_up_slot(replica):
            self._tell(GpuSetAside(fault.host, fault.gpu or "", replica))
            self._job.replicas[replica].actor.move.broadcast()

    def on_retired(self, retired: Retired) -> Retired:
        """Returns what has become of the replica."""
        job, replica = self._job, retired.replica
        homes = [job.outposts[address] for address in self._placement.homes[replica]]
        job.stop_replica(replica, is_dead=retired.how != "finished")
        if retired.how == "finished" and not job.is_winding_down:
            job.is_winding_down = True
            for child in job.replicas.values():
                child.actor.job_finished.broadcast()
        has_other_gpus = self._placement.is_in_bad_slot(replica)
        if has_other_gpus and retired.how == "unwell":
            retired = Retired(replica, "displaced")
        may_move = retired.how == "unwell" and self._may_blame(homes, replica)
        self._placement.vacate(replica)
        for outpost in homes if may_move else ():
            self.close(outpost, "set_aside")
        if retired.how == "unwell":
            retired = Retired(replica, "displaced" if may_move else "abandoned")
        elif retired.how == "left" and any(outpost.closing for outpost in homes):
            retired = Retired(replica, "displaced")
        has_nowhere_to_go = self._settings.is_local and not has_other_gpus
        if retired.how == "displaced" and (job.is_winding_down or has_nowhere_to_go):
            retired = Retired(replica, "left")
        if retired.how == "displaced":
            self._placement.waiting.append(replica)
        else:
            job.retired[replica] = retired
        return retired

    def close(self, outpost: Outpost, why: Literal["notice", "set_aside"]) -> None:
        """Its replicas leave at the end of a step."""
        job = self._job
        if outpost.closing is not None or (why == "set_aside" and outpost is job.store_keeper):
            return
        outpost.closing = why
        self._tell(HostNews(outpost.hostname, why))
        self._placement.close(outpost.host.address)
        for replica in self._placement.guests(outpost.host.address):
            job.replicas[replica].actor.wind_down.broadcast(to_move=True)
        if job.evacuated is None and all(
            each.closing == "notice" for each in job.outposts.values()
        ):
            job.evacuated = []
        if outpost is job.store_keeper:
            self._tell(Stranded(f"{outpost.hostname} is leaving the job, and {_NO_STORE}"))

    def lose(self, outpost: Outpost, cause: str, kind: str = "lost") -> None:
        job = self._job
        guests = self._placement.guests(outpost.host.address)
        victims: list[int | None] = [*guests]
        # One that was never ready is no news after the start: it is tried again and again.
        is_expected = outpost.closing is not None or (outpost.site is None and job.has_begun)
        if not guests and (kind == "unfit" or not is_expected):
            victims.append(None)
        for replica in victims:
            self._tell(Fault("host", replica, kind, cause, outpost.hostname))
        if job.keeper is not None and job.keeper.outpost is outpost:
            job.stop_keeper()
        for replica in guests:
            job.stop_replica(replica, is_dead=True)
            self._placement.vacate(replica)
            self._placement.waiting.append(replica)
        self._release(outpost, is_lost=True, avoid=kind == "unfit")
        if outpost is job.store_keeper:
            self._tell(Halted(f"{outpost.hostname} was lost, and {_NO_STORE}"))

    def check(self) -> None:
        """Moves a lighthouse that may be cut off before it evicts the replicas that are not."""
        job, keeper = self._job, self._job.keeper
        closing = [outpost for outpost in job.outposts.values() if outpost.closing]
        for outpost in closing:
            outpost.checks_closing += 1
        if keeper is not None and self._is_cut_off(keeper):
            self._move_lighthouse(keeper, "its host does not answer")
        if closing or job.keeper is not keeper:
            self.settle()

    def _move_lighthouse(self, keeper: Post, cause: str) -> None:
        self._tell(Fault("lighthouse", None, "silent", cause, keeper.outpost.hostname))
        self._job.stop_keeper()

    def _is_cut_off(self, keeper: Post) -> bool:
        limit = max(self._plan.checks_in(self._settings.silence_timeout) // 2, 2)
        if min(keeper.child.unanswered, keeper.outpost.unanswered) < limit:
            return False
        other = self._best_for_lighthouse()  # If none answers, the controller may be.
        return other is not None and other.unanswered == 0

    def _begin(self) -> bool:
        job, settings = self._job, self._settings
        ready = list(job.outposts.values())
        if any(outpost.site is None for outpost in ready):
            return False
        usable = [outpost for outpost in ready if outpost.closing is None]
        if len(usable) < settings.working_hosts:
            self._tell(Halted(f"it needs {settings.working_hosts} hosts, and has {len(usable)}"))
            return False
        if (problem := _loopback_among(usable)) is not None:
            self._tell(Halted(problem))
            return False
        job.has_begun = True
        for outpost in usable[: settings.working_hosts]:
            self._open(outpost)
        self._placement.waiting[:0] = range(settings.replicas)
        placed = self._placement.place()
        for outpost in usable[settings.working_hosts :]:
            self._open(outpost)
        self._place_lighthouse()
        for replica in placed:
            job.start_replica(replica)
        return True

    def _open(self, outpost: Outpost) -> None:
        gpus = 0 if outpost.site is None else len(outpost.site.gpus.gpus)
        self._placement.open(outpost.host.address, gpus // self._settings.ranks_per_host)

    def _may_blame(self, homes: list[Outpost], replica: int) -> bool:
        self._hosts_in_vain[replica] += 1
        if (
            len(self._job.outposts) == len(homes)
            or self._job.store_keeper in homes
            or self._hosts_in_vain[replica] >= _MAX_HOSTS_IN_VAIN
        ):
            return False
        # Its neighbours may be doing well.
        address = homes[0].host.address
        return self._placement.guests(address) == [replica] or self._placement.could_do_without(
            address
        )

    def _best_for_lighthouse(self) -> Outpost | None:
        """A spare if there is one, so that its loss costs no replica.

        A closing host if no other answers, since the replicas need a lighthouse in order to leave.
        """
        job = self._job
        # Once there is a view in the run folder, a detached lighthouse must see that.
        needs_folder = self._settings.detach and job.store_keeper is None and job.listening.term > 0
        ranked = [
            (
                outpost.unanswered > 1,
                outpost.closing is not None,
                outpost.was_isolated,
                site.is_mirror,
                len(self._placement.guests(address)),
                index,
                outpost,
            )
            for index, (address, outpost) in enumerate(job.outposts.items())
            if (site := outpost.site) is not None
            and (outpost.closing is None or job.replicas)
            and job.store_keeper in (None, outpost)
            and not (needs_folder and site.is_mirror)
        ]
        return min(ranked)[-1] if ranked else None

    def _place_lighthouse(self) -> None:
        job, keeper = self._job, self._job.keeper
        if keeper is not None and keeper.outpost.checks_closing < _CHECKS_FOR_FURTHER_NOTICES:
            return
        target = self._best_for_lighthouse()
        if keeper is not None and target is not None and target.closing:
            return
        if target is not None or not job.replicas:
            job.stop_keeper()
        if target is not None:
            job.start_keeper(target)

    def _release_closed_hosts(self) -> None:
        job = self._job
        if job.evacuated is not None and job.keeper is not None and job.keeper.outpost.closing:
            return  # A scheduler may end them all when one ends.
        for address, outpost in list(job.outposts.items()):
            is_used = self._placement.guests(address) or (
                job.keeper and job.keeper.outpost is outpost
            )
            if outpost.checks_closing >= _CHECKS_FOR_FURTHER_NOTICES and not is_used:
                self._release(outpost, is_lost=False, avoid=outpost.closing == "set_aside")

    def _release(self, outpost: Outpost, is_lost: bool, avoid: bool) -> None:
        job = self._job
        job.remove_host(outpost, is_lost)
        if job.evacuated is None or outpost.closing != "notice":
            self._tell(Released(outpost.host, avoid))
            return
        job.evacuated.append(outpost.host)
        if not any(each.closing == "notice" for each in job.outposts.values()):
            self._tell(Evacuated(job.evacuated))
            job.evacuated = None


def _loopback_among(outposts: list[Outpost]) -> str | None:
    ips = {outpost.hostname: outpost.site.ip for outpost in outposts if outpost.site is not None}
    unreachable = [name for name, ip in ips.items() if ipaddress.ip_address(ip).is_loopback]
    if not 0 < len(unreachable) < len(ips):
        return None
    return (
        f"the other hosts cannot reach {unreachable[0]} at {ips[unreachable[0]]}; give its address "
        "in the network in place of its name"
    )
