"""Synchronous training: each step is one round, in which the replicas sum their gradients."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

from roost import _core
from roost._run.events import Committed
from roost._run.membership import JobOver
from roost.ft._data.keys import ShareKey
from roost.ft._rounds import Commit, Round
from roost.ft._state.buffers import BufferChanges
from roost.ft._state.changes import fingerprints
from roost.ft._state.fingerprints import Fingerprints
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Share, ShareStats, Step, StepOutcome, merge
from roost.ft._sync.method import RoundKind, SyncMethod
from roost.ft._sync.worker import Worker
from roost.ft._tensors import as_floats, full_digest, sampled_digest


class _ShareNote(NamedTuple):
    """All that a share gives beside its gradient. Notes travel as plain tuples, which is faster."""

    slot: int
    stats: tuple[Any, ...]
    cursor: Any
    buffers: BufferChanges | None
    modes: int | None
    """A digest of which modules were in eval mode, unless the share has set that itself."""


class _Note(NamedTuple):
    wants_stop: bool
    wants_checkpoint: bool
    shares: list[tuple[Any, ...]]


class StepSync(SyncMethod):
    """A step has `shares` *slots*, which are the leaves of the sum. The lighthouse deals those out.

    Each slot is filled with the number of a share from the queue, alike on all replicas.
    """

    is_every_step = True

    def __init__(self, worker: Worker, state: RegisteredState, shares: int) -> None:
        super().__init__(worker, state, shares)
        self._rerun = self._session.membership.directions.rerun
        self._first_step = 0  # In which this process has computed a share.
        self.on_initialized()

    @property
    def floats(self) -> int:
        return self._worker.gradients.floats

    def sampled_digest(self) -> Callable[[], int]:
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
            self._begin_round(self._digest_of_step(), lambda: _Note(True, False, []))
            is_unanimous = all(_Note(*n).wants_stop for n in self._session.rounds.finish().notes)
            self._internal["last_step"] = self._internal["completed"] + (0 if is_unanimous else 1)

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker, buffers = self._worker, self._state.buffers
        numbers = self._share_numbers(step.number, count)
        worker.gradients.update()
        if step.replaying and not worker.has_warmed_up:
            before = buffers.read(in_full=True)
            yield from worker.warm_up(step.number, self._queue.peek(0))
            buffers.undo_changes(before, report=False, in_full=True)
        worker.gradients.clear()
        rounds, digest = self._session.rounds, self._digest_of_step()
        computed: list[Callable[[], _ShareNote]] = []

        def note() -> _Note:
            self.check_unchanged()
            return _Note(False, self.wants_checkpoint(), [tuple(read()) for read in computed])

        while True:
            self._begin_round(digest, note)
            while not isinstance(task := rounds.next_task(), Commit):
                if task.share in numbers:
                    computed.append((yield from self._compute(step, task, numbers)))
                rounds.computed(took_work=task.share in numbers)
            voters = [_Note(*each) for each in task.notes]
            if not self._is_void(voters, step):
                return self._install(step, task, voters, numbers, digest())
            computed.clear()

    def _install(
        self,
        step: Step,
        commit: Commit,
        voters: list[_Note],
        numbers: Mapping[int, int],
        digest: int,
    ) -> StepOutcome:
        worker, session = self._worker, self._session
        shares = sorted((each for voter in voters for each in voter.shares), key=lambda s: s[0])
        notes = {each[0]: _ShareNote(*each) for each in shares}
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
        self.leads = session.rounds.leads
        self.is_checkpoint_wanted = any(voter.wants_checkpoint for voter in voters)
        metrics = stats.means()
        replicas = [r for r, voter in zip(commit.replicas, voters, strict=True) if voter.shares]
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

    def _digest_of_step(self) -> Callable[[], int]:
        """A vote carries it, and votes that differ commit nothing."""
        every = self._internal["hash_every"]
        if every and (self._internal["completed"] + 1) % every == 0:
            digest = full_digest(self._worker.gradients.with_frozen)
            return lambda: digest
        return self.sampled_digest()

    def _begin_round(self, digest: Callable[[], int], note: Callable[[], _Note]) -> None:
        round_ = Round(
            RoundKind.STEP,
            digest,
            lambda: tuple(note()),
            dealt=True,
            idle=True,
            floats=self.floats,
            doubles=self._worker.gradients.doubles,
            in_lockstep=self._worker.ranks_are_in_lockstep,
        )
        self._session.rounds.begin(round_)

    def _compute(
        self, step: Step, task: _core.Compute, numbers: Mapping[int, int]
    ) -> Generator[Share, None, Callable[[], _ShareNote]]:
        """Reading the note waits for a GPU, and so is put off until the vote."""
        worker, state, slot = self._worker, self._state, task.share
        can_lend = worker.gradients.collector.is_native
        target = functools.partial(self._session.rounds.open_target, can_lend)
        worker.source.expect(self._likely_next(task, numbers))
        # A restarted replica is told only of those buffers that the first slot has changed.
        self._first_step = self._first_step or step.number
        in_full = state.is_early(step.number) or step.number == self._first_step
        before, modes = state.buffers.read(in_full), state.attributes.modes()
        stats, cursor = yield from worker.compute(step.number, slot, numbers[slot], target)
        # As DDP keeps the buffers of its first rank, all replicas keep those of the first slot.
        changes, has_set_modes = state.buffers.undo_changes(before, slot == 0, in_full)
        return lambda: _ShareNote(
            slot, tuple(stats()), cursor, changes() or None, None if has_set_modes else modes
        )

    def _likely_next(self, action: _core.Compute, numbers: Mapping[int, int]) -> Iterator[ShareKey]:
        """Yields the rest of this replica's slots, and then the same slots of the steps after."""
        positions = {slot: position for position, slot in enumerate(numbers)}
        slots = [slot for ends in action.plan for slot in range(*ends) if slot in numbers]
        for steps in itertools.count():
            for slot in sorted(slots):
                if steps > 0 or slot >= action.share:
                    yield self._worker.key(self._queue.peek(steps * len(numbers) + positions[slot]))

    def _is_void(self, voters: list[_Note], step: Step) -> bool:
        """Whether the round was no step, since some replica asked to stop or none had a share."""
        stops = [voter.wants_stop for voter in voters]
        if all(stops):  # Only a replica that is catching up can have missed that.
            raise JobOver
        if any(stops):
            self._internal["last_step"] = step.number
        return any(stops) or not any(voter.shares for voter in voters)
