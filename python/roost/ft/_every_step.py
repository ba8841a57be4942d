"""Synchronous training: each step is one round, in which the replicas sum their gradients."""

from __future__ import annotations

import itertools
import operator
import pickle
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from roost import _core
from roost._launch.events import Committed
from roost._launch.membership import Directions, JobOver
from roost.ft._buffers import SmallBuffers
from roost.ft._data import ShareKey, spread
from roost.ft._devices import stream_of
from roost.ft._gradients import Collector
from roost.ft._rounds import Kind, Rounds
from roost.ft._session import check_kind
from roost.ft._step import Share, Step, StepOutcome, Tally, merge
from roost.ft._tensors import as_floats, full_digest, sampled_digest
from roost.ft._worker import Worker

_STOP = b"stop"
_STEPS_OF_STANDSTILL = 20


class EveryStep(Rounds):
    keeps_state = True

    def __init__(
        self,
        worker: Worker,
        buffers: SmallBuffers,
        shares: int,
        own: dict[str, Any],
        directions: Directions,
    ) -> None:
        super().__init__(worker, shares, own)
        self._buffers = buffers
        self._rerun = directions.rerun
        self._standstill = (0, 0)  # A digest, and for how many steps it has been that.
        own["hash_every"] = directions.hash_every

    @property
    def floats(self) -> int:
        return self._worker.gradients.floats

    def digest(self) -> int:
        return sampled_digest(self._worker.gradients.parameters)

    def audit(self) -> int:
        return full_digest(self._worker.gradients.parameters)

    def on_founding(self) -> None:
        self._own["hash_every"] = self._worker.session.membership.directions.hash_every

    def begin_step(self, replaying: bool) -> bool:
        return replaying

    def agree_on_stop(self) -> None:
        """Replicas that want to stop say so in place of the next step, which is then void."""
        session = self._worker.session
        if self._own["last_step"] is None and any(session.confer(self.wants_stop)):
            self._begin(self._digest_of_step(), _STOP)
            unanimous = all(seat.note == _STOP for seat in session.await_commit(Kind.STEP).notes)
            self._own["last_step"] = self._own["completed"] + (0 if unanimous else 1)

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker, session = self._worker, self._worker.session
        numbers = self._numbers(step.number, count)
        if step.replaying:
            before = self._buffers.read()
            yield from worker.rehearse(step.number, self._queue.peek(0))
            self._buffers.go_back_to(before)
        digest = self._digest_of_step()
        while True:
            self._begin(digest)
            while isinstance(turn := session.next_turn(), _core.Compute):
                yield from self._compute(step, turn, numbers)
            assert isinstance(turn, _core.Commit)
            if not self._is_void(check_kind(turn, Kind.STEP), step):
                break

        seats = [(seat.replica, seat.shares) for seat in turn.notes]
        notes = sorted((slot, pickle.loads(note)) for _, shares in seats for slot, note in shares)
        committed = [numbers[slot] for slot, _ in notes]
        self._queue.take(committed)
        for slot, (_, cursor, _) in notes:
            worker.source.commit(slot, cursor)
        tally, skipped = worker.install(
            as_floats(turn.sum),
            merge(Tally(*tally) for _, (tally, _, _) in notes),
        )
        if not skipped:  # Or one bad batch would spoil the statistics for good.
            _, (_, _, changes) = notes[0]
            self._buffers.apply(worker.from_first_data_rank(changes))
        self.leads = turn.leader
        self._watch_for_standstill(digest, skipped)
        metrics = tally.means()
        replicas = [replica for replica, shares in seats if shares]
        session.report(
            Committed(
                session.membership.replica,
                *(step.number, metrics["loss"], tally.weight, replicas, committed, skipped, digest),
            )
        )
        return StepOutcome(metrics, committed, self.leads and session.rank == 0, skipped)

    def _watch_for_standstill(self, digest: int, skipped: bool) -> None:
        steps = self._standstill[1] + 1 if digest == self._standstill[0] and not skipped else 0
        self._standstill = (digest, steps)
        if steps == _STEPS_OF_STANDSTILL and self.leads and self._worker.session.rank == 0:
            warnings.warn(
                f"the weights have not changed for {steps} steps; a zero_grad() before "
                "optimizer.step() erases the agreed gradient",
                stacklevel=1,
            )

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
        before = self._buffers.read()
        tally, cursor = yield from worker.compute(
            step.number, turn.share, numbers[turn.share], collect
        )
        # As DDP keeps the buffers of its first rank, all keep those of the first slot.
        changes = self._buffers.changes_since(before) if turn.share == 0 else {}
        self._buffers.go_back_to(before)
        participant.computed(pickle.dumps((tuple(tally), cursor, changes)))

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
