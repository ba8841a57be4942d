"""Computes shares, and turns their sum into the model's gradient, however replicas sync."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import torch

from roost._launch.events import Position
from roost.ft._data import ShareKey, Source
from roost.ft._devices import divide
from roost.ft._gradients import Collector, Gradients
from roost.ft._ranks import Ranks
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._session import Session
from roost.ft._step import Share, Tally, merge

T = TypeVar("T")

_MAX_SKIPPED_IN_A_ROW = 20

# Losses are multiplied by their weights too, so the scale may have to fall below 1.
_FIRST_SCALE = 2.0**10
_LEAST_SCALE = 2.0**-16
_GREATEST_SCALE = 2.0**24
_STEPS_BEFORE_GROWTH = 2000


class Worker:
    session: Session

    def __init__(
        self,
        gradients: Gradients,
        ranks: Ranks,
        source: Source,
        seed: int,
        scales_loss: bool,
        state: dict[str, Any],
    ) -> None:
        self.gradients = gradients
        self.source = source
        self._ranks = ranks
        self._seed = seed
        self._scales_loss = scales_loss
        self._state = state
        self._rehearsed_in: int | None = None
        state.update(scale=_FIRST_SCALE if scales_loss else 1.0, good_steps=0, skipped_in_a_row=0)

    def key(self, number: int) -> ShareKey:
        rank, ranks = self._ranks.data_rank, len(self._ranks.data_peers)
        return ShareKey(number, rank, derive_seed(self._seed, number, rank), ranks)

    def compute(
        self, step: int, slot: int, number: int, collect: Callable[[], Collector] | None
    ) -> Generator[Share, None, tuple[Tally, Any]]:
        """Returns the share's tally and its stream's cursor."""
        gradients, key = self.gradients, self.key(number)
        collector = None

        def backward(loss: torch.Tensor, weight: float, last: bool) -> None:
            nonlocal collector
            if weight == 0 and self._ranks.size == 1:  # Other ranks would wait in a collective.
                return
            if last and collect is not None:
                gradients.collector = collector = collect()
            try:
                (loss * (weight * self._state["scale"])).backward()
            finally:
                gradients.collector = None

        self.session.membership.position = Position(step, number)
        gradients.clear()
        batch, cursor = self.source.load(slot, key)
        seed_generators(derive_seed(key.seed, "compute"))
        share = Share(key, batch, backward)
        yield share
        gradients.check_frozen()
        tally = share._close()
        if collect is not None:
            tally = tally._replace(absent=(collector or collect()).finish())
        self.session.membership.position = Position(step)
        return tally, cursor

    def rehearse(self, step: int, number: int) -> Iterator[Share]:
        """One share that counts for nothing, so that nobody waits for this replica to compile."""
        if self._rehearsed_in is None:
            self._rehearsed_in = step
            yield from self.compute(step, 0, number, None)

    def end_step(self, step: int) -> None:
        if step == self._rehearsed_in:  # The rest of the loop's body may have compiled too.
            self.session.participant.warmed()

    def from_first_data_rank(self, value: T) -> T:
        return self.session.confer(value)[self._ranks.data_peers[0]]

    def install(self, total: torch.Tensor, tally: Tally) -> tuple[Tally, bool]:
        """Sets `.grad` from the sum. Returns the tally of all ranks, and whether it is skipped."""
        self.gradients.clear()
        peers = self._ranks.data_peers
        tallies = self.session.confer(tally)
        tally = merge(tallies[rank] for rank in peers)
        self._ranks.average_rest(total)
        divisor = tally.weight * self._state["scale"] / len(peers)
        finite = all(self.session.confer(divide(total, divisor)))
        if finite:
            self.gradients.install(total, set(tally.absent or ()))
        self._count(finite, overflowed=tally.weight > 0)
        return tally, not finite

    def check_progress(self) -> None:
        if (count := self._state["skipped_in_a_row"]) >= _MAX_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient has not been finite for {count} steps in a row; "
                "lower the learning rate, or look for bad data"
            )

    def _count(self, finite: bool, overflowed: bool) -> None:
        state = self._state
        if finite:
            state.update(good_steps=state["good_steps"] + 1, skipped_in_a_row=0)
            if self._scales_loss and state["good_steps"] % _STEPS_BEFORE_GROWTH == 0:
                state["scale"] = min(state["scale"] * 2, _GREATEST_SCALE)
        elif self._scales_loss and overflowed and state["scale"] > _LEAST_SCALE:
            state.update(scale=state["scale"] / 2, good_steps=0)
        else:
            state["skipped_in_a_row"] += 1
