"""Takes one group through its steps: the quorum, the all-reduces, and the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta

import torch

from roost._common.stderr import warn
from roost._core import GpuError, Reason
from roost._run.events import Committed, Position
from roost._run.gpu_faults import gpu_trouble
from roost.ft._errors import EvictedError
from roost.torchft._healing import GroupState
from roost.torchft._member import Member
from roost.torchft._quorum import Quorum, Step, Vote, combine, quorum_of
from roost.torchft._reduction import Reduction
from roost.torchft._work import ReduceQueue, Task

_CURABLE = (Reason.DISCONNECTED, Reason.SILENT, Reason.HUNG, Reason.CUT_OFF, Reason.EVICTED)


class Group:
    def __init__(
        self, state: GroupState, join: Callable[[], Member], least: int, most: int | None
    ) -> None:
        self._state = state
        self._join = join
        self._least = max(least, 1)
        self._most = most
        self._queue = ReduceQueue()
        self._scratch = torch.empty(0, dtype=torch.float32, device="cpu")  # The queue's to use.
        self._member: Member | None = None
        self._is_evicted = False
        self._is_closed = False
        self._gpu_error: Exception | None = None
        self.replica = -1
        self.step = Step()
        self.has_quorum = False

    def start(self, timeout: timedelta) -> None:
        if self._is_closed:
            raise RuntimeError("this Manager has been shut down")
        self._queue.drain()
        while True:
            try:
                return self._start(timeout)
            except EvictedError as error:
                self._rejoin_or_raise(error)

    def quorum(self) -> Quorum:
        if self.step.quorum is None:
            self.step.quorum = self._look()
        return self.step.quorum

    def reduce(self, reduction: Reduction, result: object, counts_all: bool = False) -> Task:
        self._joined().session.break_collective_if_drilled()
        participant = self._joined().participant
        step, quorum, replica = self.step, self.quorum(), self.replica
        if counts_all:
            quorum = quorum._replace(counted=quorum.members)

        # After report_error the all-reduces go on, or other ranks would wait for them.
        def run() -> None:
            if not step.is_broken:
                try:
                    reduction.run(participant, quorum, replica, self._scratch)
                except Exception as error:
                    step.abort(error)
                    if isinstance(error, GpuError) or gpu_trouble(error):
                        self._gpu_error = error

        step.has_reduced = True
        if self._joined().session.ranks == 1 or not reduction.may_use_nccl:
            return self._queue.submit(run, result)
        # Torch uses NCCL between the ranks. Two communicators can deadlock unless all GPUs launch
        # their work in one order, so the caller launches nothing meanwhile.
        task = self._queue.submit(run, result)
        task.wait()
        return task

    def decide(self) -> bool:
        member, state = self._joined(), self._state
        self._queue.drain()
        if self._gpu_error is not None:  # It would fail every step, for all groups.
            raise self._gpu_error
        try:
            if not self._vote(self.step.error is None):
                return False
        except EvictedError as error:
            self._rejoin_or_raise(error)
            return False
        counted = sorted(self.quorum().counted)
        state.step += 1
        state.batches += len(counted)
        member.session.membership.position = Position(state.step, committed=True)
        member.session.report(Committed(self.replica, state.step, math.nan, 0, counted, (), False))
        return True

    def close(self, finished: bool) -> None:
        self._is_closed = True
        self._queue.close()
        if self.has_quorum:
            self.quorum()  # It may still be asked about.
        member, self._member = self._member, None
        if member is not None:
            member.leave(finished)
            del self._state.session

    def _start(self, timeout: timedelta) -> None:
        if self._member is None or self._is_evicted:
            self.has_quorum = False
            self._member, self._is_evicted = self._join(), False
            self._state.session = self._member.session
            self.replica = self._member.session.membership.replica
        session = self._member.session
        if self.has_quorum and not self.step.is_decided:
            if not any(session.all_gather(self.step.has_reduced)):
                self.step.error = None
                return
            self._vote(is_fine=False)
        self.step, self.has_quorum = Step(), False
        try:
            self._member.enter(timeout)
        finally:
            self._state.lock.end_reading()
        self._state.report_join()
        session.membership.position = Position(self._state.step + 1)
        if session.ranks > 1:
            # Ranks in different epochs would wait for each other across the groups, in a cycle.
            self.step.quorum = min(session.all_gather(self._look()))
        self.has_quorum = True

    def _look(self) -> Quorum:
        participant = self._joined(needs_quorum=False).participant
        healing_in = None if self._state.joiners_count else participant.round
        return quorum_of(*participant.voters(), healing_in, self._most)

    def _vote(self, is_fine: bool) -> bool:
        member, step, quorum = self._joined(), self.step, self.quorum()
        self._state.load_pending()
        own = Vote(quorum.epoch, is_fine and len(quorum.counted) >= self._least, step.is_broken)
        of_group = combine(member.session.all_gather(own))
        verdict = combine(member.agree(of_group, digest=self._state.step))
        step.is_decided, step.is_broken = True, verdict.is_broken
        return verdict.is_fine

    def _joined(self, needs_quorum: bool = True) -> Member:
        if self._member is None or (needs_quorum and not self.has_quorum):
            raise RuntimeError(
                "this Manager has been shut down" if self._is_closed else "call start_quorum first"
            )
        return self._member

    def _rejoin_or_raise(self, error: EvictedError) -> None:
        """Several ranks may hear of it at different points of the loop, so they need a restart."""
        session = self._state.session
        if session.membership.supervised or session.ranks > 1 or error._reason not in _CURABLE:
            raise error
        if not self._is_evicted:
            warn(f"{error}; joining again")
        self._joined(needs_quorum=False).leave(finished=False)
        self.step.abort(error)
        self._is_evicted = True
