"""Which stewards a job has, and where. It starts and stops them; the JobActor decides."""

from __future__ import annotations

import contextlib
import itertools
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from roost import _core
from roost._common.addresses import network_host, split_address
from roost._common.private_files import save_pickle
from roost._launch.plan import Plan
from roost._launch.reports import Listening
from roost._launch.site import LOOPBACK, Site
from roost._launch.supervisors.base import SUPERVISORS, Child, Headquarters, Steward, job_mesh
from roost._launch.supervisors.host_actor import TIDYING_SECONDS, HostActor
from roost._launch.supervisors.lighthouse_actors import LighthouseKeeper
from roost._launch.supervisors.placement import Placement
from roost._launch.supervisors.replica_actor import Posting, ReplicaActor
from roost._run.events import Retired
from roost.actor import Future
from roost.actor._runtime import process
from roost.actor._workers import Host


@dataclass(eq=False)
class Outpost:
    """One of the job's hosts."""

    host: Host
    steward: Child[HostActor] | None = None
    """None for the controller's own machine."""
    site: Site | None = None
    """None until it is ready."""
    closing: Literal["notice", "set_aside"] | None = None
    checks_closing: int = 0
    is_warm: bool = False
    was_isolated: bool = False
    """A lighthouse here did not hear the other hosts."""

    @property
    def hostname(self) -> str:
        return self.host.name if self.site is None else self.site.hostname

    @property
    def unanswered(self) -> int:
        return 0 if self.steward is None else self.steward.unanswered


@dataclass(frozen=True)
class Post:
    child: Child[Any]
    role: Literal["host", "lighthouse", "supervisor"]
    outpost: Outpost
    replica: int | None = None

    def stop(self) -> Future[None]:
        return self.child.stop(TIDYING_SECONDS if self.role == "host" else 0)


class Deployment:
    """A detached job keeps it in the run folder, for its next controller."""

    headquarters: Headquarters

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        settings = plan.settings
        self.placement = Placement(settings.replicas_per_host, settings.hosts_per_replica)
        self.outposts: dict[str, Outpost] = {}
        self.posts: dict[str, Post] = {}  # By the names of their stewards.
        self.replicas: dict[int, Child[ReplicaActor]] = {}
        self.retired: dict[int, Retired] = {}
        self.restarts: Counter[int] = Counter()
        self.keeper: Post | None = None
        self.listening = Listening(0, "")
        self.store_keeper: Outpost | None = None
        """Has the only view store, so that the lighthouse cannot move."""
        self.has_begun = False
        self.is_winding_down = False
        self.evacuated: list[Host] | None = None
        """While all hosts have notice: those that are gone by now."""
        self._dead: dict[int, int] = {}  # An incarnation above all that a replica has had.
        self._last_incarnation = 0
        self._strays: dict[str, list[Post]] = defaultdict(list)  # On hosts that were lost.
        self._must_introduce = False
        self._tidying: list[Future[None]] = []  # The stewards of hosts that have been removed.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tidying": []}

    def add_own_machine(self) -> None:
        address, hostname = process().core.host, socket.gethostname()
        site = Site(hostname, self._plan.folder, gpus=self._plan.program.find_gpus())
        self.outposts[address] = Outpost(Host(address, hostname), site=site)

    def add_host(self, host: Host, coming: Iterable[Host] = ()) -> None:
        ip = _ip_of(host, [*self.outposts, *(each.address for each in coming)])
        outpost = self.outposts[host.address] = Outpost(host)
        outpost.steward = self._post("host", outpost, HostActor, ip).child
        for stray in self._strays.pop(host.address, ()):
            stray.stop()

    def remove_host(self, outpost: Outpost, is_lost: bool) -> None:
        """Its replicas and its lighthouse are gone by now."""
        address = outpost.host.address
        del self.outposts[address]
        self.placement.close(address)
        if outpost.steward is not None:
            ending = self._dismiss(self.posts[outpost.steward.name])
            self._tidying = [each for each in self._tidying if each._poll() is None]
            if not is_lost or outpost.unanswered <= 1:
                self._tidying.append(ending)
        if not (is_lost and self._plan.settings.detach):
            self._strays.pop(address, None)

    def start_replica(self, replica: int) -> None:
        outposts = [self.outposts[address] for address in self.placement.homes[replica]]
        hosts = job_mesh(self._plan, self.placement.homes[replica])
        sites = [outpost.site for outpost in outposts if outpost.site is not None]
        slot, restarts = self.placement.slots[replica], self.restarts[replica]
        posting = Posting(replica, self._next_incarnation(), restarts, hosts, sites, slot)
        post = self._post("supervisor", outposts[0], ReplicaActor, posting, replica=replica)
        self.replicas[replica] = post.child
        post.child.actor.find_lighthouse.broadcast(self.listening)
        if self.keeper is not None:
            post.child.actor.meet.broadcast(self.keeper.child.actor)

    def stop_replica(self, replica: int, is_dead: bool) -> None:
        """Its trainer is leased to its steward, and goes with that."""
        self._dismiss(self.posts[self.replicas.pop(replica).name])
        if is_dead:
            self._dead[replica] = self._next_incarnation()
            if self.keeper is not None:
                self.keeper.child.actor.report_death.broadcast(replica, self._dead[replica])

    def warm_spares(self) -> None:
        for address, outpost in self.outposts.items():
            if outpost.steward is not None and outpost.site is not None and not outpost.is_warm:
                outpost.is_warm = True
                if not self.placement.guests(address):
                    outpost.steward.actor.warm_up.broadcast()

    def start_keeper(self, outpost: Outpost) -> None:
        assert outpost.site is not None
        self.keeper = self._post("lighthouse", outpost, LighthouseKeeper, outpost.site, self._dead)
        if outpost.site.is_mirror and self._plan.settings.detach:
            self.store_keeper = outpost
        for replica in self.replicas.values():
            replica.actor.meet.broadcast(self.keeper.child.actor)

    def stop_keeper(self) -> None:
        keeper, self.keeper = self.keeper, None
        if keeper is not None:
            self._dismiss(keeper)

    def find_lighthouse(self, listening: Listening) -> None:
        if listening > self.listening:
            self.listening = listening
            for replica in self.replicas.values():
                replica.actor.find_lighthouse.broadcast(listening)

    def stop_guests(self) -> list[Future[None]]:
        """The replicas and the lighthouse."""
        for stray in itertools.chain.from_iterable(self._strays.values()):
            stray.stop()
        return [self._dismiss(post) for post in list(self.posts.values()) if post.role != "host"]

    def stop_hosts(self) -> list[Future[None]]:
        """Also gives the ends of hosts removed earlier, whose stewards die with the controller."""
        return [*self._tidying, *map(self._dismiss, list(self.posts.values()))]

    def publish(self) -> None:
        """Lets a detached job go on from here without this controller."""
        if not self._plan.settings.detach:
            return
        with contextlib.suppress(OSError):  # A full disk must not stop the training.
            save_pickle(self._plan.folder.deployment_file, self)
        if self._must_introduce and self.keeper is not None:
            self._must_introduce = False
            # A mirror may hold the only copy of the model, so it must wait to be asked for that.
            sites = [outpost.site for outpost in self.outposts.values()]
            may_end = not any(site is not None and site.is_mirror for site in sites)
            self.keeper.child.actor.meet.broadcast(
                {replica: child.actor for replica, child in self.replicas.items()},
                [post.child.actor for post in self.posts.values() if may_end],
            )

    def _post(
        self,
        role: Any,
        outpost: Outpost,
        cls: type[Steward],
        *args: Any,
        replica: int | None = None,
    ) -> Post:
        name = f"{role}-{_core.random_id():016x}"
        address, detach = outpost.host.address, self._plan.settings.detach
        hosts = job_mesh(self._plan, [address], detach, despite_notice=role == "lighthouse")
        child = Child(
            hosts, name, cls, name, self._plan, self.headquarters, *args, preload=SUPERVISORS
        )
        child.actor.start.broadcast(child.actor)
        self.posts[name] = Post(child, role, outpost, replica)
        self._must_introduce = True
        return self.posts[name]

    def _dismiss(self, post: Post) -> Future[None]:
        del self.posts[post.child.name]
        if self._plan.settings.detach:  # The order is lost if the host turns out to be.
            strays = self._strays[post.outpost.host.address]
            strays[:] = [*strays[-2 * self._plan.settings.replicas_per_host - 2 :], post]
        return post.stop()

    def _next_incarnation(self) -> int:
        """By the clock, so that it also passes those that an earlier controller did not save."""
        self._last_incarnation = max(self._last_incarnation + 2**20, time.time_ns())
        return self._last_incarnation


def _ip_of(host: Host, others: Iterable[str]) -> str:
    """As the controller sees it: to a machine itself, its name often leads to loopback."""
    if not host.address.startswith("tcp://"):
        return LOOPBACK
    name = split_address(host.address)[0]
    peers = (split_address(each)[0] for each in others if each.startswith("tcp://"))
    with contextlib.suppress(ValueError):
        return network_host(name, peers) if host.via is None else name
    return name
