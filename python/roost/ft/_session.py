"""One process's place in a job: its native participant, and the turns that all loops share."""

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
from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeVar

import torch

from roost import _core
from roost._run.events import Committed, Event, Joining, Measured, Resumed, SumPath
from roost._run.membership import Broadcast, BrokenCollective, JobOver, Left, Membership
from roost.ft._devices import CPU, gpu_of, settled
from roost.ft._errors import error_for
from roost.ft._snapshot import Snapshot
from roost.ft._tensors import as_floats

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.25
_LEAVE_TIMEOUT_SECONDS = 10
_QUIET_SECONDS = 10
_HANG_SIGNAL = signal.SIGRTMIN + 7


class Holder(Protocol):
    """The owner of the state that a session looks after."""

    def snapshot(self) -> Snapshot: ...
    def found(self, lost: bool) -> None: ...
    def restore(self, turn: _core.Restore) -> None: ...
    def audit(self) -> int: ...
    def before_exit(self, last: bool) -> None: ...


class Session:
    def __init__(
        self,
        membership: Membership,
        holder: Holder,
        charter: _core.Charter,
        *,
        rank: int,
        ranks: int,
        broadcast: Broadcast,
        floats: int = 0,
        device: torch.device = CPU,
        name: str = "",
        progress: int = 0,
        patience: float = 600,
    ) -> None:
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
        """An exit would finish the job. Its status cannot be seen, so it takes this to tell."""
        self._holder = holder
        self._offered: list[object] = []  # Native code reads these until settle().
        self._signal = signal.SIGTERM
        self._in_job = True
        self._why_staged: str | None = None
        self._pid = os.getpid()

        if rank == 0:
            crew = _core.Crew(rank, ranks, membership.listen, membership.token)
            broadcast(crew.address)
        else:
            crew = _core.Crew(rank, ranks, broadcast(None), membership.token)
        if membership.stack_file is not None:
            faulthandler.register(_HANG_SIGNAL, membership.stack_file, all_threads=False)
        self.participant = membership.participant = _core.Participant(
            crew=crew,
            token=membership.token,
            lighthouse=membership.lighthouse_address,
            lighthouse_file=os.fsencode(membership.lighthouse_file or ""),
            listen=membership.listen,
            shares_memory=os.environ.get("ROOST_SHARED_MEMORY") != "0",
            replica=membership.replica,
            incarnation=membership.incarnation,
            name=name,
            charter=charter,
            progress=progress,
            floats=floats,
            gpu=gpu_of(device),
            patience=patience,
            link_timeout=membership.link_timeout,
            hang_signal=0 if membership.stack_file is None else _HANG_SIGNAL,
        )
        if membership.asked_to_leave:
            self.participant.ask_to_leave()
        if membership.standalone:
            atexit.register(self._finish_unless_failed)

    def leave_at(self, *signals: signal.Signals) -> None:
        """Unless the program handles them itself.

        A second one has its usual effect, except under a launcher: there it is a host agent that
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
        if isinstance(event, Committed | Measured | Resumed):
            event = dataclasses.replace(event, epoch=self.participant.epoch)
        self.membership.report(event)

    def next_turn(self, while_idle: Callable[[], None] = lambda: None) -> object:
        """The next Proceed, Compute or Commit."""
        while True:
            match turn := self.participant.next_turn(_SIGNAL_CHECK_SECONDS):
                case _core.Idle():
                    if self.membership.asked_to_leave and self.participant.is_paused:
                        self.participant.ask_to_leave()
                    while_idle()
                case _core.Offer():
                    snapshot = self._holder.snapshot()
                    self._offered += (parts := snapshot.parts())
                    self.participant.offer(snapshot.head, settled(parts))
                case _core.Found():
                    self._holder.found(turn.lost)
                    self.participant.founded()
                case _core.Restore():
                    self._holder.restore(turn)
                    self.participant.restored()
                case _core.Audit():
                    self.participant.audited(self._holder.audit())
                case _core.Leave():
                    self.leave(finished=False)
                    self._holder.before_exit(turn.last)
                    raise Left(128 + self._signal)
                case _core.Dismissal():
                    raise self._dismissed(turn)
                case _core.Commit():
                    self._report_sum_path()
                    return turn
                case _:
                    return turn

    def _report_sum_path(self) -> None:
        """After a commit, since NCCL also fails at a peer's death, and then nothing commits."""
        if (why := self.participant.sum_path.why_staged) not in (None, self._why_staged):
            assert why is not None
            self._why_staged = why
            self.membership.report(SumPath(self.membership.replica, self.rank, why))

    def await_proceed(self, while_idle: Callable[[], None] = lambda: None) -> bool:
        """Whether what follows is a replay."""
        turn = self.next_turn(while_idle)
        assert isinstance(turn, _core.Proceed)
        return turn.replaying

    def join(self) -> bool:
        """The first await_proceed(). Without a launcher, nothing else would tell of a long wait."""
        due = time.monotonic() + _QUIET_SECONDS

        def remark() -> None:
            nonlocal due
            if self.membership.standalone and self.rank == 0 and time.monotonic() > due:
                due = math.inf
                address = self.membership.lighthouse_address
                print(f"roost: still waiting to join the job at {address}", file=sys.stderr)

        self.report(Joining(self.membership.replica))
        return self.await_proceed(remark)

    def await_commit(self, kind: int) -> _core.Commit:
        """Leaves out any share that it is dealt."""
        while not isinstance(turn := self.next_turn(), _core.Commit):
            self.participant.computed(None)
        return check_kind(turn, kind)

    def open_vector(self) -> torch.Tensor:
        try:
            return as_floats(self.participant.open_vector())
        except _core.GpuError:
            # After a fault a replica may need one vector more, and torch keeps all it has had.
            torch.cuda.empty_cache()
            return as_floats(self.participant.open_vector())

    def break_collective_if_drilled(self) -> None:
        if self.membership.breaks_next_collective:
            raise BrokenCollective("a drill has made its all-reduce fail")

    def filled(self, floats: int, streams: Collection[int]) -> None:
        self.break_collective_if_drilled()
        for stream in streams:
            self.participant.follow(stream)
        self.participant.filled(floats)

    def settle(self) -> None:
        """Waits until the state may change."""
        if self._offered:
            self.participant.settle()
            self._offered = []

    def confer(self, value: T) -> list[T]:
        """The value of each of this replica's ranks."""
        if self.ranks == 1:
            return [value]
        words = self.participant.confer(pickle.dumps(value))
        while not words:  # The replica is dismissed, and this raises why.
            self.next_turn()
        return [pickle.loads(word) for word in words]

    def leave(self, finished: bool) -> None:
        if self._in_job and os.getpid() == self._pid:
            self._in_job = False
            atexit.unregister(self._finish_unless_failed)
            has_seat = self.participant.seats()[0] > 0
            self.participant.leave(finished, _LEAVE_TIMEOUT_SECONDS if has_seat else 1)

    def _dismissed(self, dismissal: _core.Dismissal) -> BaseException:
        self._in_job = False
        atexit.unregister(self._finish_unless_failed)
        error = error_for(dismissal)
        if isinstance(error, JobOver) and not self.membership.supervised:
            print(
                "roost: the job has finished; start a new lighthouse for another", file=sys.stderr
            )
        return error

    def _finish_unless_failed(self) -> None:
        if not hasattr(sys, "last_value"):
            self.leave(finished=self.is_at_end)


def check_kind(commit: _core.Commit, kind: int) -> _core.Commit:
    if commit.kind != kind:
        raise _core.RoostError(
            "this replica is at another point of the program than the job; all must take the same "
            "steps, and make the same calls of once in the same order"
        )
    return commit


def notes_of(commit: _core.Commit) -> list[Any]:
    return [pickle.loads(seat.note) for seat in commit.notes]
