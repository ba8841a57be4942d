"""LocalSGD and DiLoCo: steps are each replica's own, and a round syncs one fragment."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost import _core
from roost._run.algorithms import DiLoCo
from roost._run.events import Committed
from roost.ft._collector import Target
from roost.ft._devices import divide
from roost.ft._rounds import Commit, Round
from roost.ft._state.fingerprints import Fingerprint, Fingerprints
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Share, ShareStats, Step, StepOutcome, merge
from roost.ft._sync.fragments import Fragment, cut
from roost.ft._sync.ledger import Ledger
from roost.ft._sync.method import RoundKind, SyncMethod
from roost.ft._sync.worker import Worker
from roost.ft._tensors import as_floats, full_digest, sampled_digest


class _Note(NamedTuple):
    member: int
    contributes: bool
    wants_stop: bool
    stats_by_step: dict[int, tuple[Any, ...]]
    """The statistics of the steps since its last note."""


@dataclass
class _Sync:
    fragment: Fragment | None
    """None for a round that only finds out who is there."""
    step: int
    commit: Commit | None = None


class DiLoCoSync(SyncMethod):
    """The steps from one sync to the next are a *period*, and need no message.

    Who trains which shares in a period follows from the notes of the sync before it, alike on all
    replicas. A sync begins `delay` steps before the period's end, and is summed meanwhile.
    """

    is_every_step = False

    def __init__(
        self, worker: Worker, state: RegisteredState, shares: int, settings: DiLoCo
    ) -> None:
        super().__init__(worker, state, shares)
        internal = state.internal
        self._names = set(worker.gradients.names)
        self._settings = settings
        self._ledger = Ledger(internal.setdefault("ledger", {}), self._queue, shares)
        parts = cut(worker.gradients, settings)
        internal["fragments"] = [{} for _ in parts]
        self._fragments = [
            Fragment(part, settings, state)
            for part, state in zip(parts, internal["fragments"], strict=True)
        ]
        internal.update(
            {
                "period_ends": None,
                "syncs": 0,
                "synced_at": [0] * len(parts),
                "logged": 0,
                "requeued": [],
            }
        )
        internal.update({"dealt_in": 0, "writer": None})
        device = worker.gradients.device
        self._total = torch.empty(worker.gradients.floats, dtype=torch.float32, device=device)
        self._member: int | None = None
        self._stats: dict[int, tuple[Any, ...]] = {}  # Plain ones, as checkpoints hold them.
        self._contributes = False
        self._sync: _Sync | None = None

    @property
    def floats(self) -> int:
        return max(fragment.floats for fragment in self._fragments)

    @property
    def can_admit(self) -> bool:
        return self._sync is None

    def sampled_digest(self) -> Callable[[], int]:
        return sampled_digest([fragment.shared for fragment in self._fragments])

    def full_digest(self) -> int:
        return full_digest(fragment.shared for fragment in self._fragments)

    def fingerprints(self) -> Fingerprints:
        internal, gradients = self._internal, self._worker.gradients
        tensors = {
            "the shared weights": [t for each in internal["fragments"] for t in each.values()]
        }
        if internal["period_ends"] is None:  # Between loops all have the same.
            tensors |= {n: [p] for n, p in zip(gradients.names, gradients.parameters, strict=True)}
        return {label: Fingerprint(full_digest(each), b"") for label, each in tensors.items()}

    def on_compared(self, is_first_voter: bool) -> None:
        super().on_compared(is_first_voter)
        if self._internal["period_ends"] is not None:
            self._find_leader()

    def on_initialized(self) -> None:
        """Takes the place of the checkpoint's writer, whose unsynced work the weights hold."""
        internal = self._internal
        for fragment in self._fragments:
            fragment.migrate()
        internal["period_ends"] = None
        self._ledger.start_over(internal["completed"])
        if internal["writer"] is not None:
            self._member, self._contributes = internal["writer"][0], True
            self._stats = dict(internal["writer"][1])

    def begin_step(self, is_replay: bool) -> bool:
        if self._internal["period_ends"] is None:
            self._begin_sync(None)
            self._deal(self._finish_sync(alpha=0))
        self._find_leader()
        return not self._ledger.shares_of(self._member_id(), self._internal["completed"] + 1)

    def _find_leader(self) -> None:
        """The leader is the first replica that was dealt shares and is still there."""
        session = self._session
        voters = session.participant.voters()[1]
        first = next(
            (voter.replica for voter in voters if voter.joined < self._internal["dealt_in"]), None
        )
        self.leads = session.all_gather(first == session.membership.replica)[0]

    def run(self, step: Step, count: int | None) -> Generator[Share, None, StepOutcome]:
        worker = self._worker
        if count is not None:
            raise ValueError("count needs sync='step'")
        if worker.gradients.update() and (new := set(worker.gradients.names) - self._names):
            raise RuntimeError(
                f"{min(new)} was unfrozen after the Replica was made, and is in no fragment; make "
                "the Replica while it requires a gradient, and freeze it afterwards"
            )
        numbers = self._ledger.shares_of(self._member_id(), step.number)
        worker.gradients.clear()
        if not numbers:
            yield from worker.warm_up(step.number, self._queue.peek(0))
            return StepOutcome(collections.defaultdict(lambda: math.nan), [], False, False)

        of_shares: list[Callable[[], ShareStats]] = []

        def target() -> Target:
            return Target(self._total, adds=bool(of_shares))

        for index, number in enumerate(numbers):
            following = self._ledger.shares_of(self._member_id(), step.number + 1)
            worker.source.expect(map(worker.key, numbers[index:] + following))
            of_shares.append((yield from worker.compute(step.number, index, number, target))[0])
        self.check_unchanged()
        stats, skipped = worker.set_gradients(self._total, merge(read() for read in of_shares))
        self._stats[step.number] = (stats.weight, stats.metrics, None)
        self._contributes = True
        return StepOutcome(stats.means(), numbers, self.leads and self._session.rank == 0, skipped)

    def between_steps(self) -> None:
        internal = self._internal
        assert internal["period_ends"] is not None
        if internal["completed"] == internal["period_ends"] - self._settings.delay:
            self._begin_sync(self._fragments[internal["syncs"] % len(self._fragments)])
            if self._settings.delay > 0:
                self._session.rounds.overlap()
        if internal["completed"] == internal["period_ends"]:
            self._deal(self._finish_sync(self._settings.alpha))
            self._contributes = False
            self._find_leader()
        internal["writer"] = (self._member_id(), dict(self._stats))

    def finish_round(self) -> None:
        if self._sync is not None and self._sync.commit is None:
            self._sync.commit = self._session.rounds.finish()

    def end_loop(self) -> None:
        internal = self._internal
        if self._sync is not None:
            self._finish_sync(alpha=0)
        if (
            min(internal["synced_at"]) == internal["logged"] == internal["completed"]
            and not internal["period_ends"]
        ):
            return
        name = self._member_id()
        self._contributes = self._contributes or self._ledger.has_unsynced(
            name, internal["completed"]
        )
        for _ in self._fragments:
            index = internal["syncs"] % len(self._fragments)
            if internal["synced_at"][index] < internal["completed"]:
                self._begin_sync(self._fragments[index])
                self._finish_sync(alpha=0)
        if internal["logged"] < internal["completed"]:
            self._begin_sync(None)
            self._finish_sync(alpha=0)
        for fragment in self._fragments:
            fragment.update_local(alpha=0)
        self._ledger.close(internal["completed"])
        internal.update({"period_ends": None, "writer": None})
        self._contributes = False

    def _member_id(self) -> int:
        """Unlike a replica's number, this id tells the process from those before and after it."""
        if self._member is None:
            self._member = self._session.all_gather(_core.random_id())[0]
        return self._member

    def _begin_sync(self, fragment: Fragment | None) -> None:
        session = self._session
        contributes = self._contributes and fragment is not None
        note = _Note(
            self._member_id(), contributes, any(session.all_gather(self.wants_stop)), self._stats
        )
        digest = self.sampled_digest()() if fragment is None else full_digest([fragment.shared])
        round_ = Round(
            RoundKind.SYNC, lambda: digest, lambda: note, quantized=self._settings.quantize
        )
        if fragment is not None:
            round_ = round_._replace(
                idle=not contributes, floats=fragment.floats, doubles=fragment.doubles
            )
        session.rounds.begin(round_)
        if fragment is not None and contributes:
            target = session.rounds.open_target()
            fragment.write_progress(target.vector)
            target.on_filled(fragment.floats)
        self._stats = {}
        self._sync = _Sync(fragment, self._internal["completed"])

    def _finish_sync(self, alpha: float) -> list[_Note]:
        self.finish_round()
        sync, self._sync, internal = self._sync, None, self._internal
        assert sync is not None
        assert sync.commit is not None
        notes: list[_Note] = sync.commit.notes
        internal["requeued"] += self._ledger.drop_absent(
            {note.member for note in notes}, internal["logged"]
        )
        skipped = False
        if sync.fragment is not None:
            mean = as_floats(sync.commit.sum)
            contributors = max(sum(note.contributes for note in notes), 1)
            finite = all(divide(part, contributors) for part in sync.fragment.typed(mean))
            skipped = not all(self._session.all_gather(finite))
            if not skipped and any(note.contributes for note in notes):
                sync.fragment.step(mean)
            sync.fragment.update_local(0 if skipped else alpha)
            internal["synced_at"][self._fragments.index(sync.fragment)] = internal["completed"]
            internal["syncs"] += 1
        self._log(sync, sync.commit.replicas, notes, skipped)
        if sync.fragment is not None:
            self._ledger.count_sync(sync.step, len(self._fragments))
        if internal["last_step"] is None and any(note.wants_stop for note in notes):
            internal["last_step"] = internal["completed"] + (sync.fragment is None)
        return notes

    def _deal(self, notes: list[_Note]) -> None:
        first = self._internal["completed"] + 1
        steps = range(first, first + self._settings._period)
        self._ledger.deal([note.member for note in notes], steps)
        self._internal.update(
            {"period_ends": steps[-1], "dealt_in": self._session.participant.round}
        )

    def _log(self, sync: _Sync, replicas: list[int], notes: list[_Note], skipped: bool) -> None:
        session, internal = self._session, self._internal
        for step in range(internal["logged"] + 1, sync.step + 1):
            took_part = [
                (r, n) for r, n in zip(replicas, notes, strict=True) if step in n.stats_by_step
            ]
            stats = merge(ShareStats(*note.stats_by_step[step]) for _, note in took_part)
            shares = [s for _, note in took_part for s in self._ledger.shares_of(note.member, step)]
            session.report(
                Committed(
                    *(session.membership.replica, step, stats.means()["loss"], stats.weight),
                    *([replica for replica, _ in took_part], sorted(shares), skipped),
                    requeued=internal["requeued"],
                )
            )
            internal.update({"logged": step, "requeued": []})
