"""One process's part in a job. It drives the native participant, for ft and torchft alike.

The participant speaks the commit protocol, sums and heals. Whenever it needs something of Python,
it returns an action. Those that concern the state are answered here, through callbacks.
The others go to `Rounds`.
"""

from __future__ import annotations

import atexit
import dataclasses
import faulthandler
import math
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from roost import _core
from roost._common.stderr import warn
from roost._run.events import Committed, Event, Joining, Measured, Resumed, SumPath
from roost._run.membership import Broadcast, BrokenCollective, JobOver, Left, Membership
from roost.ft._devices import CPU, gpu_of, synchronized
from roost.ft._errors import error_for
from roost.ft._rounds import Rounds, WhileIdle
from roost.ft._state.snapshot import Snapshot

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.25
_LEAVE_TIMEOUT_SECONDS = 10
_QUIET_SECONDS = 10
_HANG_SIGNAL = signal.SIGRTMIN + 7


@dataclasses.dataclass(frozen=True)
class StateCallbacks:
    """What a session asks of the owner of the state. The defaults suit one that has none."""

    snapshot: Callable[[], Snapshot] = lambda: Snapshot(None)
    """A peer is to heal from this replica."""
    initialize: Callable[[bool], None] = lambda is_state_lost: None
    """The job is to start from this replica's state, or from a checkpoint that it loads."""
    restore: Callable[[_core.Restore], None] = lambda action: None
    """This replica has received its peers' snapshot."""
    digest: Callable[[], int] = lambda: 0
    """This replica has healed, and its weights are to be compared with its peers'."""
    before_exit: Callable[[bool], None] = lambda is_last: None
    """This replica has left the job on request."""


class Session:
    def __init__(self, membership: Membership, rank: int, ranks: int) -> None:
        if membership.participant is not None:
            raise RuntimeError("a process of a job can make only one Replica or Manager")
        if membership.ranks not in (None, ranks):
            raise RuntimeError(
                f"this replica has {membership.ranks} procs, and torch.distributed knows of "
                f"{ranks}; call torch.distributed.init_process_group first"
            )
        self.membership = membership
        self.rank, self.ranks = rank, ranks
        self.is_at_end = False
        """Whether an exit would finish the job. An atexit handler cannot see the exit status."""
        self._offered: list[object] = []  # Native code reads these until wait_for_donation().
        self._signal = signal.SIGTERM
        self._in_job = True
        self._why_staged: str | None = None
        self._pid = os.getpid()

    def connect(
        self,
        callbacks: StateCallbacks,
        config: _core.JobConfig,
        broadcast: Broadcast,
        *,
        floats: int = 0,
        device: torch.device = CPU,
        name: str = "",
        progress: int = 0,
        timeout: float = 600,
    ) -> None:
        """Links this replica's ranks, and asks the lighthouse to let it join."""
        membership, self._callbacks = self.membership, callbacks
        if self.rank == 0:
            group = _core.RankGroup(0, self.ranks, membership.listen, membership.token)
            broadcast(group.address)
        else:
            group = _core.RankGroup(self.rank, self.ranks, broadcast(None), membership.token)
        if membership.stack_file is not None:
            faulthandler.register(_HANG_SIGNAL, membership.stack_file, all_threads=False)
        self.participant = membership.participant = _core.Participant(
            group=group,
            token=membership.token,
            lighthouse=membership.lighthouse_address,
            lighthouse_file=os.fsencode(membership.lighthouse_file or ""),
            listen=membership.listen,
            shares_memory=os.environ.get("ROOST_SHARED_MEMORY") != "0",
            replica=membership.replica,
            incarnation=membership.incarnation,
            name=name,
            config=config,
            progress=progress,
            floats=floats,
            gpu=gpu_of(device),
            timeout=timeout,
            link_timeout=membership.link_timeout,
            hang_signal=0 if membership.stack_file is None else _HANG_SIGNAL,
        )
        self.rounds = Rounds(self.participant, weakref.proxy(self), device)
        if membership.asked_to_leave:
            self.participant.ask_to_leave()
        if membership.standalone:
            atexit.register(self._finish_unless_failed)

    def leave_at(self, *signals: signal.Signals) -> None:
        """Makes these signals ask the replica to leave, unless the program handles them itself.

        A second signal has its usual effect, except under a launcher: there it is a host agent that
        passes on what the scheduler has sent too.
        """

        def handle(number: int, frame: object) -> None:
            self._signal = signal.Signals(number)
            if os.getpid() != self._pid or not self.membership.supervised:
                signal.signal(number, usual[number])
            if os.getpid() == self._pid:
                self.membership.ask_to_leave()
            else:
                signal.raise_signal(number)

        usual = {int(number): signal.getsignal(number) for number in signals}
        for number, handler in usual.items():
            is_default = handler in (signal.SIG_DFL, signal.default_int_handler)
            if is_default and threading.current_thread() is threading.main_thread():
                signal.signal(number, handle)

    def report(self, event: Event) -> None:
        if self.rank != 0:
            return
        if isinstance(event, Committed):
            event = dataclasses.replace(
                event, epoch=self.participant.epoch, leads=self.rounds.leads
            )
        elif isinstance(event, Measured | Resumed):
            event = dataclasses.replace(event, epoch=self.participant.epoch)
        self.membership.report(event)

    def next_action(self, while_idle: WhileIdle) -> object:
        """Returns the next action for `Rounds`, and answers all others on the way."""
        while True:
            match action := self.participant.next_action(_SIGNAL_CHECK_SECONDS):
                case _core.Idle():
                    if self.membership.asked_to_leave and self.participant.is_paused:
                        self.participant.ask_to_leave()
                    while_idle()
                case _core.SendSnapshot():
                    snapshot = self._callbacks.snapshot()
                    self._offered += (parts := snapshot.parts())
                    self.participant.send_snapshot(snapshot.head, synchronized(parts))
                case _core.Bootstrap():
                    self._callbacks.initialize(action.lost)
                    self.participant.bootstrapped()
                case _core.Restore():
                    self._callbacks.restore(action)
                    self.participant.restored()
                case _core.HashWeights():
                    self.participant.weights_hashed(self._callbacks.digest())
                case _core.Leave():
                    self.leave(finished=False)
                    self._callbacks.before_exit(action.last)
                    raise Left(128 + self._signal)
                case _core.Dismissal():
                    raise self._dismissed(action)
                case _core.Commit():
                    self._report_sum_path()
                    return action
                case _:
                    return action

    def _report_sum_path(self) -> None:
        """Waits for a commit, since NCCL also fails at a peer's death, which is not its fault."""
        if (why := self.participant.sum_path.why_staged) not in (None, self._why_staged):
            assert why is not None
            self._why_staged = why
            self.membership.report(SumPath(self.membership.replica, self.rank, why))

    def join(self) -> bool:
        """Is `rounds.join`, and tells of a long wait, if there is no launcher to do so."""
        due = time.monotonic() + _QUIET_SECONDS

        def remark() -> None:
            nonlocal due
            if self.membership.standalone and self.rank == 0 and time.monotonic() > due:
                due = math.inf
                address = self.membership.lighthouse_address
                warn(f"still waiting to join the job at {address}")

        self.report(Joining(self.membership.replica))
        return self.rounds.join(remark)

    def count_voters(self) -> int:
        return self.participant.voter_count

    def break_collective_if_drilled(self) -> None:
        if self.membership.breaks_next_collective:
            raise BrokenCollective("a drill has made its all-reduce fail")

    def wait_for_donation(self) -> None:
        """Waits until any snapshot for a healing peer is copied, so that the state may change."""
        if self._offered:
            self.participant.wait_for_snapshot()
            self._offered = []

    def all_gather(self, value: T) -> list[T]:
        """Returns the value of each of this replica's ranks. A fault ends the wait for them."""
        if self.ranks == 1:
            return [value]
        gathered = self.participant.all_gather_ranks(pickle.dumps(value))
        while not gathered:  # The replica is dismissed, and this raises why.
            self.next_action(lambda: None)
        return [pickle.loads(each) for each in gathered]

    def leave(self, finished: bool) -> None:
        if self._in_job and os.getpid() == self._pid:
            self._in_job = False
            atexit.unregister(self._finish_unless_failed)
            is_admitted = self.participant.voters()[0] > 0
            self.participant.leave(finished, _LEAVE_TIMEOUT_SECONDS if is_admitted else 1)

    def _dismissed(self, dismissal: _core.Dismissal) -> BaseException:
        self._in_job = False
        atexit.unregister(self._finish_unless_failed)
        error = error_for(dismissal)
        if isinstance(error, JobOver) and not self.membership.supervised:
            warn("the job has finished; start a new lighthouse for another")
        return error

    def _finish_unless_failed(self) -> None:
        if not hasattr(sys, "last_value"):
            self.leave(finished=self.is_at_end)
