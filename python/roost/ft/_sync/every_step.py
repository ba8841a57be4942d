"""Synchronous training: each step is one round, in which the replicas sum their gradients."""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from roost import _core
from roost._run.events import Committed
from roost._run.membership import JobOver
from roost.ft._data.keys import ShareKey
from roost.ft._devices import stream_of
from roost.ft._gradients import GradientCollector
from roost.ft._session import check_kind
from roost.ft._state.buffers import BufferChanges
from roost.ft._state.changes import fingerprints
from roost.ft._state.fingerprints import Fingerprints
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Share, ShareStats, Step, StepOutcome, merge
from roost.ft._sync.method import RoundKind, SyncMethod
from roost.ft._sync.worker import Worker
from roost.ft._tensors import as_floats, full_digest, sampled_digest

# What a replica's own note may say.
_STOP = b"stop"
_CHECKPOINT = b"checkpoint"


class _ShareNote(NamedTuple):
    """All that a share gives beside its gradient. It travels as a plain tuple, which is faster."""

    stats: tuple[Any, ...]
    cursor: Any
    buffers: BufferChanges | None
    modes: int | None
    """A digest of which modules were in eval mode, unless the share has set that itself."""
    wants_checkpoint: bool


class StepSync(SyncMethod):
    """A step has `shares` *slots*, which are the leaves of the sum. The lighthouse deals those out.

    Each slot is filled with the number of a share from the queue, alike on all replicas.
    """

    is_every_step = True

    def __init__(self, worker: Worker, state: RegisteredState, shares: int) -> None:
        super().__init__(worker, state, shares)
        self._rerun = self._session.membership.directions.rerun
        self.on_initialized()

    @property
    def floats(self) -> int:
        return self._worker.gradients.floats

    def sampled_digest(self) -> int:
        return sampled_digest(self._worker.gradients.parameters)

    def full_digest(self) -> int:
        return full_digest(self._worker.gradients.parameters)

    def fingerprints(self) -> Fingerprints:
        return fingerprints(self._state, in_full=True)

    def on_initialized(self) -> None:
        self._internal["hash_every"] = self._session.membership.directions.hash_every

    def begin_step(self, is_replay: bool) -> bool:
        return is_replay

    def agree_on_stop(self) -> None:
        """Replicas that want to stop say so in place of the next step, whose round is then void."""
        if self._internal["last_step"] is None and any(self._session.all_gather(self.wants_stop)):
            self._worker.gradients.update()
            self._begin_round(self._digest_of_step(), _STOP)
            voters = self._session.await_commit(RoundKind.STEP).notes
            is_unanimous = all(voter.note == _STOP for voter in voters)
            self._internal["last_step"] = self._internal["completed"] + (0 if is_unanimous else 1)

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker, buffers = self._worker, self._state.buffers
        numbers = self._share_numbers(step.number, count)
        worker.gradients.update()
        if step.replaying and not worker.has_warmed_up:
            before = buffers.read(in_full=True)
            yield from worker.warm_up(step.number, self._queue.peek(0))
            buffers.undo_changes(before, report=False, in_full=True)
        digest = self._digest_of_step()
        while True:
            self._begin_round(digest, _CHECKPOINT if self.wants_checkpoint() else b"")
            # After its last share the participant sums, votes, and waits for the lighthouse.
            while isinstance(action := self._session.next_action(), _core.Compute):
                yield from self._compute(step, action, numbers)
            assert isinstance(action, _core.Commit)
            if not self._is_void(check_kind(action, RoundKind.STEP), step):
                return self._apply_commit(step, action, numbers, digest)

    def _apply_commit(
        self, step: Step, commit: _core.Commit, numbers: Mapping[int, int], digest: int
    ) -> StepOutcome:
        worker, session, voters = self._worker, self._session, commit.notes
        pickled = sorted(pair for voter in voters for pair in voter.shares)
        notes = {slot: _ShareNote(*pickle.loads(note)) for slot, note in pickled}
        if len({note.modes for note in notes.values()} - {None}) > 1:
            raise RuntimeError(
                "the replicas differ in which modules are in eval mode; call model.train() after "
                "an evaluation, or evaluate inside replica.once"
            )
        committed = [numbers[slot] for slot in notes]
        self._queue.take(committed)
        for slot, note in notes.items():
            worker.source.commit(slot, note.cursor)
        stats = merge(ShareStats(*note.stats) for note in notes.values())
        stats, skipped = worker.set_gradients(as_floats(commit.sum), stats)
        if not skipped:  # Or one bad batch would spoil batch norm's statistics for good.
            changes = worker.agree_on_buffers(next(iter(notes.values())).buffers or BufferChanges())
            self._state.buffers.apply(changes, worker.gradients.device)
        self.leads = commit.is_first_voter
        self.is_checkpoint_wanted = any(voter.note == _CHECKPOINT for voter in voters) or any(
            note.wants_checkpoint for note in notes.values()
        )
        metrics = stats.means()
        replicas = [voter.replica for voter in voters if voter.shares]
        session.report(
            Committed(
                session.membership.replica,
                *(step.number, metrics["loss"], stats.weight, replicas, committed, skipped, digest),
            )
        )
        return StepOutcome(metrics, committed, self.leads and session.rank == 0, skipped)

    def _share_numbers(self, step: int, count: int | None) -> dict[int, int]:
        """Maps slots to shares. Fewer shares are spread out, so that all replicas get some."""
        count = self._shares if count is None else operator.index(count)
        if not 1 <= count <= self._shares:
            raise ValueError(f"count must be from 1 to {self._shares}, not {count}")
        numbers = {i * self._shares // count: self._queue.peek(i) for i in range(count)}
        if self._rerun is not None and step in self._rerun.shares:
            return {s: n for s, n in numbers.items() if n in self._rerun.shares[step]}
        return numbers

    def _digest_of_step(self) -> int:
        """A vote carries it, and votes that differ commit nothing."""
        every = self._internal["hash_every"]
        if every and (self._internal["completed"] + 1) % every == 0:
            return full_digest(self._worker.gradients.with_frozen)
        return self.sampled_digest()

    def _begin_round(self, digest: int, note: bytes) -> None:
        self._session.participant.begin(
            RoundKind.STEP,
            self.floats,
            dealt=True,
            quantized=False,
            idle=True,
            digest=digest,
            note=note,
            stream=stream_of(self._worker.gradients.device),
            doubles=self._worker.gradients.doubles,
        )

    def _compute(
        self, step: Step, action: _core.Compute, numbers: Mapping[int, int]
    ) -> Generator[Share, None, None]:
        worker, session, state, slot = self._worker, self._session, self._state, action.share
        if slot not in numbers:
            session.participant.computed(None)
            return

        def collect() -> GradientCollector:
            return GradientCollector(worker.gradients, session.open_vector(), session.filled)

        worker.source.expect(self._likely_next(action, numbers))
        in_full = state.is_early(step.number)
        before, modes = state.buffers.read(in_full), state.attributes.modes()
        stats, cursor = yield from worker.compute(step.number, slot, numbers[slot], collect)
        # As DDP keeps the buffers of its first rank, all replicas keep those of the first slot.
        changes, has_set_modes = state.buffers.undo_changes(before, slot == 0, in_full)
        note = _ShareNote(
            tuple(stats),
            cursor,
            changes or None,
            None if has_set_modes else modes,
            self.wants_checkpoint(),
        )
        session.participant.computed(pickle.dumps(tuple(note)))

    def _likely_next(self, action: _core.Compute, numbers: Mapping[int, int]) -> Iterator[ShareKey]:
        """Yields the rest of this replica's slots, and then the same slots of the steps after."""
        positions = {slot: position for position, slot in enumerate(numbers)}
        slots = [slot for ends in action.plan for slot in range(*ends) if slot in numbers]
        for steps in itertools.count():
            for slot in sorted(slots):
                if steps > 0 or slot >= action.share:
                    yield self._worker.key(self._queue.peek(steps * len(numbers) + positions[slot]))

    def _is_void(self, commit: _core.Commit, step: Step) -> bool:
        """Whether the round was no step, since some replica asked to stop or none had a share."""
        voters = commit.notes
        stops = [voter.note == _STOP for voter in voters]
        if all(stops):  # Only a replica that is catching up can have missed that.
            raise JobOver
        if any(stops):
            self._internal["last_step"] = step.number
        return any(stops) or not any(voter.shares for voter in voters)
