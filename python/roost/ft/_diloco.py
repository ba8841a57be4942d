"""LocalSGD and DiLoCo: steps are each replica's own, and a round syncs one fragment."""

from __future__ import annotations

import collections
import math
import pickle
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost import _core
from roost._run.algorithms import DiLoCo
from roost._run.events import Committed
from roost.ft._devices import divide, stream_of
from roost.ft._fingerprints import Fingerprint
from roost.ft._fragments import Fragment, cut
from roost.ft._gradients import Collector
from roost.ft._ledger import Ledger
from roost.ft._rounds import Kind, Rounds
from roost.ft._session import notes_of
from roost.ft._state import Fingerprints, RegisteredState
from roost.ft._step import Share, Step, StepOutcome, Tally, merge
from roost.ft._tensors import as_floats, full_digest, sampled_digest
from roost.ft._worker import Worker


class _Note(NamedTuple):
    member: int
    contributes: bool
    wants_stop: bool
    tallies: dict[int, tuple[Any, ...]]
    """Of the steps since its last note."""


@dataclass
class _Sync:
    fragment: Fragment | None
    """None for a round that only finds out who is there."""
    step: int
    commit: _core.Commit | None = None


class Periodic(Rounds):
    keeps_state = False

    def __init__(
        self, worker: Worker, state: RegisteredState, shares: int, settings: DiLoCo
    ) -> None:
        super().__init__(worker, shares, own := state.own)
        self._names = set(worker.gradients.names)
        self._settings = settings
        self._ledger = Ledger(own.setdefault("ledger", {}), self._queue, shares)
        parts = cut(worker.gradients, settings)
        own["fragments"] = [{} for _ in parts]
        self._fragments = [
            Fragment(part, settings, state)
            for part, state in zip(parts, own["fragments"], strict=True)
        ]
        # `period_ends` is None while no shares are dealt. `synced_at` is by fragment.
        own.update(period_ends=None, syncs=0, synced_at=[0] * len(parts), logged=0, requeued=[])
        own.update(dealt_in=0, writer=None)
        self._device = worker.gradients.device
        self._total = torch.empty(worker.gradients.floats, dtype=torch.float32, device=self._device)
        self._member: int | None = None
        self._tallies: dict[int, tuple[Any, ...]] = {}  # Plain ones, as checkpoints hold them.
        self._contributes = False
        self._sync: _Sync | None = None

    @property
    def floats(self) -> int:
        return max(fragment.floats for fragment in self._fragments)

    @property
    def at_entry(self) -> bool:
        return self._sync is None

    def digest(self) -> int:
        return sampled_digest(fragment.shared for fragment in self._fragments)

    def audit(self) -> int:
        return full_digest(fragment.shared for fragment in self._fragments)

    def fingerprints(self) -> Fingerprints:
        own, gradients = self._own, self._worker.gradients
        tensors = {"the shared weights": [t for each in own["fragments"] for t in each.values()]}
        if own["period_ends"] is None:  # Between loops all have the same.
            tensors |= {n: [p] for n, p in zip(gradients.names, gradients.parameters, strict=True)}
        return {label: Fingerprint(full_digest(each), b"") for label, each in tensors.items()}

    def on_compared(self, has_first_seat: bool) -> None:
        super().on_compared(has_first_seat)
        if self._own["period_ends"] is not None:
            self._find_leader()

    def on_founding(self) -> None:
        """It goes on as the checkpoint's writer, whose unsynced work its weights hold."""
        own = self._own
        for fragment in self._fragments:
            fragment.migrate()
        own["period_ends"] = None
        self._ledger.start_over(own["completed"])
        if own["writer"] is not None:
            self._member, self._contributes = own["writer"][0], True
            self._tallies = dict(own["writer"][1])

    def begin_step(self, replaying: bool) -> bool:
        if self._own["period_ends"] is None:
            self._send(None)
            self._deal(self._land(alpha=0))
        self._find_leader()
        return not self._ledger.shares_of(self._name(), self._own["completed"] + 1)

    def _find_leader(self) -> None:
        """The first of those with shares who is still there."""
        session = self._worker.session
        seats = session.participant.seats()[1]
        first = next((seat.replica for seat in seats if seat.joined < self._own["dealt_in"]), None)
        self.leads = session.confer(first == session.membership.replica)[0]

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker = self._worker
        if count is not None:
            raise ValueError("count needs sync='step'")
        if worker.gradients.update() and (new := set(worker.gradients.names) - self._names):
            raise RuntimeError(
                f"{min(new)} was unfrozen after the Replica was made, and is in no fragment; make "
                "the Replica while it requires a gradient, and freeze it afterwards"
            )
        numbers = self._ledger.shares_of(self._name(), step.number)
        if not numbers:
            yield from worker.rehearse(step.number, self._queue.peek(0))
            worker.gradients.clear()
            return StepOutcome(collections.defaultdict(lambda: math.nan), [], False, False)

        tallies: list[Tally] = []

        def collect() -> Collector:
            return Collector(worker.gradients, self._total, adds=bool(tallies))

        for index, number in enumerate(numbers):
            following = self._ledger.shares_of(self._name(), step.number + 1)
            worker.source.expect(map(worker.key, numbers[index:] + following))
            tallies.append((yield from worker.compute(step.number, index, number, collect))[0])
        tally, skipped = worker.install(self._total, merge(tallies))
        self._tallies[step.number] = (tally.weight, tally.metrics, None)
        self._contributes = True
        return StepOutcome(tally.means(), numbers, self.leads and worker.session.rank == 0, skipped)

    def between_steps(self) -> None:
        own = self._own
        if own["completed"] == own["period_ends"] - self._settings.delay:
            self._send(self._fragments[own["syncs"] % len(self._fragments)])
            if self._settings.delay > 0:
                self._worker.session.participant.overlap()
        if own["completed"] == own["period_ends"]:
            self._deal(self._land(self._settings.alpha))
            self._contributes = False
            self._find_leader()
        own["writer"] = (self._name(), dict(self._tallies))

    def before_once(self) -> None:
        if self._sync is not None and self._sync.commit is None:
            self._sync.commit = self._worker.session.await_commit(Kind.SYNC)

    def end_loop(self) -> None:
        own = self._own
        if self._sync is not None:
            self._land(alpha=0)
        if min(own["synced_at"]) == own["logged"] == own["completed"] and not own["period_ends"]:
            return
        name = self._name()
        self._contributes = self._contributes or self._ledger.has_unsynced(name, own["completed"])
        for _ in self._fragments:
            index = own["syncs"] % len(self._fragments)
            if own["synced_at"][index] < own["completed"]:
                self._send(self._fragments[index])
                self._land(alpha=0)
        if own["logged"] < own["completed"]:
            self._send(None)
            self._land(alpha=0)
        for fragment in self._fragments:
            fragment.adopt(alpha=0)
        self._ledger.close(own["completed"])
        own.update(period_ends=None, writer=None)
        self._contributes = False

    def _name(self) -> int:
        """Unlike a replica's number, it tells this process from those before and after it."""
        if self._member is None:
            self._member = self._worker.session.confer(_core.random_id())[0]
        return self._member

    def _send(self, fragment: Fragment | None) -> None:
        session = self._worker.session
        contributes = self._contributes and fragment is not None
        note = _Note(self._name(), contributes, any(session.confer(self.wants_stop)), self._tallies)
        session.participant.begin(
            Kind.SYNC,
            0 if fragment is None else fragment.floats,
            dealt=False,
            quantized=self._settings.quantize,
            idle=not contributes and fragment is not None,
            digest=self.digest() if fragment is None else full_digest([fragment.shared]),
            note=pickle.dumps(note),
            stream=stream_of(self._device),
            doubles=0 if fragment is None else fragment.doubles,
        )
        if fragment is not None and contributes:
            fragment.write_progress(session.open_vector())
            session.filled(fragment.floats, [stream_of(self._device)])
        self._tallies = {}
        self._sync = _Sync(fragment, self._own["completed"])

    def _land(self, alpha: float) -> list[_Note]:
        self.before_once()
        sync, self._sync, own = self._sync, None, self._own
        assert sync is not None
        assert sync.commit is not None
        notes: list[_Note] = notes_of(sync.commit)
        own["requeued"] += self._ledger.drop_absent({note.member for note in notes}, own["logged"])
        skipped = False
        if sync.fragment is not None:
            mean = as_floats(sync.commit.sum)
            contributors = max(sum(note.contributes for note in notes), 1)
            finite = all(divide(part, contributors) for part in sync.fragment.typed(mean))
            skipped = not all(self._worker.session.confer(finite))
            if not skipped and any(note.contributes for note in notes):
                sync.fragment.step(mean)
            sync.fragment.adopt(0 if skipped else alpha)
            own["synced_at"][self._fragments.index(sync.fragment)] = own["completed"]
            own["syncs"] += 1
        self._log(sync, [seat.replica for seat in sync.commit.notes], notes, skipped)
        if sync.fragment is not None:
            self._ledger.count_sync(sync.step, len(self._fragments))
        if own["last_step"] is None and any(note.wants_stop for note in notes):
            own["last_step"] = own["completed"] + (sync.fragment is None)
        return notes

    def _deal(self, notes: list[_Note]) -> None:
        first = self._own["completed"] + 1
        steps = range(first, first + self._settings._period)
        self._ledger.deal([note.member for note in notes], steps)
        self._own.update(period_ends=steps[-1], dealt_in=self._worker.session.participant.round)

    def _log(self, sync: _Sync, replicas: list[int], notes: list[_Note], skipped: bool) -> None:
        session, own = self._worker.session, self._own
        for step in range(own["logged"] + 1, sync.step + 1):
            took_part = [(r, n) for r, n in zip(replicas, notes, strict=True) if step in n.tallies]
            tally = merge(Tally(*note.tallies[step]) for _, note in took_part)
            shares = [s for _, note in took_part for s in self._ledger.shares_of(note.member, step)]
            session.report(
                Committed(
                    *(session.membership.replica, step, tally.means()["loss"], tally.weight),
                    *([replica for replica, _ in took_part], sorted(shares), skipped),
                    requeued=own["requeued"],
                )
            )
            own.update(logged=step, requeued=[])
