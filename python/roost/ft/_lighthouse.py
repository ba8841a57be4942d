"""A job whose replicas are actors of the user's own program."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

from roost import _core
from roost._common.addresses import lighthouse_address
from roost._common.stderr import warn
from roost._run.events import Event, Joined, remark_on
from roost._run.membership import JobOver, Membership, grant, granted, new_run_id, revoke
from roost._run.private_lighthouse import PrivateLighthouse
from roost.actor import HostMesh, this_proc
from roost.actor._runtime import process
from roost.ft._joining import MAX_REPLICA
from roost.rdma._engines import listening_address

_START_SECONDS = 120
_LEAVE_SECONDS = 10


class Lighthouse:
    """Starts a lighthouse for one job. Send it to the actors that train, and they `join` it.

    Args:
        replicas: How many the job begins with.
        host: A mesh of one host, on which it gets a proc. By default it runs in this process.
        min_replicas: The job pauses while it has fewer.
        silence_timeout: The seconds without a heartbeat after which a replica is evicted.
        hang_timeout: The seconds without progress after which a replica is evicted.
    """

    def __init__(
        self,
        replicas: int,
        *,
        host: HostMesh | None = None,
        min_replicas: int = 1,
        silence_timeout: float = 5,
        hang_timeout: float = 300,
    ) -> None:
        if not 1 <= operator.index(min_replicas) <= operator.index(replicas) <= _core.MAX_SHARES:
            raise ValueError(
                f"replicas must be from 1 to {_core.MAX_SHARES}, and min_replicas from 1 to that; "
                f"they are {replicas} and {min_replicas}"
            )
        if not all(0 < seconds < math.inf for seconds in (silence_timeout, hang_timeout)):
            raise ValueError("the timeouts must be positive and finite numbers of seconds")
        if host is not None and len(host) != 1:
            raise ValueError(f"host takes one host, such as hosts.slice(hosts=0), not {len(host)}")
        self._replicas, self._run_id = replicas, new_run_id()
        proc = this_proc() if host is None else host.spawn_procs(name="lighthouse")
        arguments = (replicas, min_replicas, silence_timeout, hang_timeout)
        actor = proc.with_restart(None).spawn("lighthouse", PrivateLighthouse, *arguments)
        self._host, self._address = actor.host_and_address.call_one().get(_START_SECONDS)

    @contextlib.contextmanager
    def join(self, replica: int) -> Iterator[None]:
        """Makes the `Replica` in the block the job's replica of that number.

        The end of the block finishes the job, and an exception leaves it to the others. If the job
        has finished already, `Replica(...)` skips the rest of the block.
        """
        membership = self._membership(replica)
        if process().agent is None:
            _core.admit_descendants_of(os.getppid())  # So that a neighbour heals without TCP.
        grant(membership)
        finished = False
        try:
            with contextlib.suppress(JobOver):
                yield
                finished = True
        finally:
            revoke()
            if (participant := membership.participant) is not None:
                participant.leave(finished, _LEAVE_SECONDS if participant.voters()[0] else 1)

    def _membership(self, replica: int) -> Membership:
        if not 0 <= operator.index(replica) <= MAX_REPLICA:
            raise ValueError(f"replicas are numbered from 0 to {MAX_REPLICA}, not {replica}")
        if granted() is not None:
            raise RuntimeError("this process is in a job already; give each replica its own procs")
        here = process()
        if (here.core.host == here.controller.host) != (self._host == here.controller.host):
            raise ValueError(
                "the replicas and their lighthouse must all be on the controller's host, or all on "
                "attached hosts; for those, give Lighthouse(..., host=hosts.slice(hosts=0))"
            )
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        incarnation = [time.time_ns()]
        if ranks > 1:
            dist.broadcast_object_list(incarnation, src=0)
        return Membership(
            here.core.token,
            _print_remark,
            self._run_id,
            lighthouse_address=lighthouse_address(self._address),
            listen=listening_address(),
            replicas=self._replicas,
            replica=replica,
            incarnation=incarnation[0],
            ranks=ranks,
            stack_file=sys.__stderr__,
        )


def _print_remark(event: Event) -> None:
    remark = remark_on(event)
    if isinstance(event, Joined) and event.donors and event.step > 0:
        remark = f"replica {event.replica} has healed, and takes part after step {event.step}"
    if remark is not None:
        warn(remark)
