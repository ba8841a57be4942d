"""Synchronous training: each step is one round, in which the replicas sum their gradients."""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from roost import _core
from roost._run.events import Committed
from roost._run.membership import Directions, JobOver
from roost.ft._buffers import Changes
from roost.ft._data import ShareKey, spread
from roost.ft._devices import stream_of
from roost.ft._gradients import Collector
from roost.ft._rounds import Kind, Rounds
from roost.ft._session import check_kind
from roost.ft._state import Fingerprints, RegisteredState
from roost.ft._step import Share, Step, StepOutcome, Tally, merge
from roost.ft._tensors import as_floats, full_digest, sampled_digest
from roost.ft._worker import Worker

_STOP = b"stop"
_CHECKPOINT = b"checkpoint"


class _Note(NamedTuple):
    """Of a share."""

    tally: tuple[Any, ...]
    cursor: Any
    changes: Changes | None
    modes: int | None
    """Unless the share has set them itself."""
    wants_checkpoint: bool


class EveryStep(Rounds):
    keeps_state = True

    def __init__(
        self,
        worker: Worker,
        state: RegisteredState,
        shares: int,
        directions: Directions,
    ) -> None:
        super().__init__(worker, shares, state.own)
        self._state = state
        self._buffers = state.buffers
        self._rerun = directions.rerun
        self._own["hash_every"] = directions.hash_every

    @property
    def floats(self) -> int:
        return self._worker.gradients.floats

    def digest(self) -> int:
        return sampled_digest(self._worker.gradients.parameters)

    def audit(self) -> int:
        return full_digest(self._worker.gradients.parameters)

    def fingerprints(self) -> Fingerprints:
        return self._state.fingerprints(in_full=True)

    def on_founding(self) -> None:
        self._own["hash_every"] = self._worker.session.membership.directions.hash_every

    def begin_step(self, replaying: bool) -> bool:
        return replaying

    def agree_on_stop(self) -> None:
        """Replicas that want to stop say so in place of the next step, which is then void."""
        session = self._worker.session
        if self._own["last_step"] is None and any(session.confer(self.wants_stop)):
            self._worker.gradients.update()
            self._begin(self._digest_of_step(), _STOP)
            unanimous = all(seat.note == _STOP for seat in session.await_commit(Kind.STEP).notes)
            self._own["last_step"] = self._own["completed"] + (0 if unanimous else 1)

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker, session = self._worker, self._worker.session
        numbers = self._numbers(step.number, count)
        worker.gradients.update()
        if step.replaying and not worker.has_rehearsed:
            before = self._buffers.read(in_full=True)
            yield from worker.rehearse(step.number, self._queue.peek(0))
            self._buffers.take_back(before, tell=False, in_full=True)
        digest = self._digest_of_step()
        while True:
            self._begin(digest, _CHECKPOINT * self.wants_checkpoint())
            while isinstance(turn := session.next_turn(), _core.Compute):
                yield from self._compute(step, turn, numbers)
            assert isinstance(turn, _core.Commit)
            if not self._is_void(check_kind(turn, Kind.STEP), step):
                break

        seats = [(seat.replica, seat.shares) for seat in turn.notes]
        pickled = sorted(pair for _, shares in seats for pair in shares)
        notes = {slot: _Note(*pickle.loads(note)) for slot, note in pickled}
        if len({note.modes for note in notes.values()} - {None}) > 1:
            raise RuntimeError(
                "the replicas differ in which modules are in eval mode; call model.train() after "
                "an evaluation, or evaluate inside replica.once"
            )
        committed = [numbers[slot] for slot in notes]
        self._queue.take(committed)
        for slot, note in notes.items():
            worker.source.commit(slot, note.cursor)
        tallies = (Tally(*note.tally) for note in notes.values())
        tally, skipped = worker.install(as_floats(turn.sum), merge(tallies))
        if not skipped:  # Or one bad batch would spoil the statistics for good.
            changes = worker.agree_on_buffers(next(iter(notes.values())).changes or Changes())
            self._buffers.apply(changes, worker.gradients.device)
        self.leads = turn.leader
        self.is_checkpoint_wanted = any(seat.note == _CHECKPOINT for seat in turn.notes) or any(
            note.wants_checkpoint for note in notes.values()
        )
        metrics = tally.means()
        replicas = [replica for replica, shares in seats if shares]
        session.report(
            Committed(
                session.membership.replica,
                *(step.number, metrics["loss"], tally.weight, replicas, committed, skipped, digest),
            )
        )
        return StepOutcome(metrics, committed, self.leads and session.rank == 0, skipped)

    def _numbers(self, step: int, count: int | None) -> dict[int, int]:
        """The share in each slot of the step."""
        count = self._shares if count is None else operator.index(count)
        if not 1 <= count <= self._shares:
            raise ValueError(f"count must be from 1 to {self._shares}, not {count}")
        numbers = {slot: self._queue.peek(i) for i, slot in enumerate(spread(count, self._shares))}
        if self._rerun is not None and step in self._rerun.shares:
            return {s: n for s, n in numbers.items() if n in self._rerun.shares[step]}
        return numbers

    def _digest_of_step(self) -> int:
        every = self._own["hash_every"]
        if every and (self._own["completed"] + 1) % every == 0:
            return full_digest(self._worker.gradients.with_frozen)
        return self.digest()

    def _begin(self, digest: int, note: bytes = b"") -> None:
        self._worker.session.participant.begin(
            Kind.STEP,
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
        self, step: Step, turn: _core.Compute, numbers: Mapping[int, int]
    ) -> Generator[Share, None, None]:
        worker, participant = self._worker, self._worker.session.participant
        if turn.share not in numbers:
            participant.computed(None)
            return

        def collect() -> Collector:
            return Collector(worker.gradients, worker.session.open_vector(), worker.session.filled)

        worker.source.expect(self._likely_next(turn, numbers))
        in_full = self._state.is_early(step.number)
        before = self._buffers.read(in_full)
        modes = self._state.attributes.modes()
        tally, cursor = yield from worker.compute(
            step.number, turn.share, numbers[turn.share], collect
        )
        # As DDP keeps the buffers of its first rank, all keep those of the first slot.
        changes, has_set_modes = self._buffers.take_back(before, turn.share == 0, in_full)
        known = None if has_set_modes else modes
        note = _Note(tuple(tally), cursor, changes or None, known, self.wants_checkpoint())
        participant.computed(pickle.dumps(tuple(note)))

    def _likely_next(self, turn: _core.Compute, numbers: Mapping[int, int]) -> Iterator[ShareKey]:
        """The rest of this replica's plan, and the same slots of the steps after."""
        positions = {slot: position for position, slot in enumerate(numbers)}
        slots = [slot for ends in turn.plan for slot in range(*ends) if slot in numbers]
        for steps in itertools.count():
            for slot in sorted(slots):
                if steps > 0 or slot >= turn.share:
                    yield self._worker.key(self._queue.peek(steps * len(numbers) + positions[slot]))

    def _is_void(self, commit: _core.Commit, step: Step) -> bool:
        seats = commit.notes
        stops = [seat.note == _STOP for seat in seats]
        if all(stops):  # Only a replica that is catching up can have missed that.
            raise JobOver
        if any(stops):
            self._own["last_step"] = step.number
        return any(stops) or not any(seat.shares for seat in seats)
