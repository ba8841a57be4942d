"""Computes shares, and turns their sum into the model's gradient, under any sync method."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from roost._run.events import Position
from roost.ft._collector import Target
from roost.ft._data.keys import ShareKey
from roost.ft._data.sources import Source
from roost.ft._devices import divide
from roost.ft._gradients import Gradients
from roost.ft._ranks.ranks import Ranks
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._session import Session
from roost.ft._state.buffers import BufferChanges
from roost.ft._state.internal import InternalState
from roost.ft._step import Share, ShareStats, merge, stats_of

_MAX_SKIPPED_IN_A_ROW = 20

# Losses are multiplied by their weights too, so the scale may have to fall below 1.
_FIRST_SCALE = 2.0**10
_LEAST_SCALE = 2.0**-16
_GREATEST_SCALE = 2.0**24
_STEPS_BEFORE_GROWTH = 2000


class Worker:
    def __init__(
        self,
        session: Session,
        gradients: Gradients,
        ranks: Ranks,
        source: Source,
        seed: int,
        scales_loss: bool,
        internal: InternalState,
    ) -> None:
        self.session = session
        self.gradients = gradients
        self.source = source
        self._ranks = ranks
        self._seed = seed
        self._scales_loss = scales_loss
        self._state = state = internal.setdefault("worker", {})
        self._warmed_up_in: int | None = None
        self.inspect: Callable[[torch.Tensor], None] = lambda loss: None
        """Sees each loss before its backward pass."""
        self.has_read_key = False
        """Whether the script has looked at any share's number or key."""
        state.update(scale=_FIRST_SCALE if scales_loss else 1.0, good_steps=0, skipped_in_a_row=0)

    def seed(self, *occasion: int | str) -> None:
        """Seeds the global generators, alike on all replicas and after any restart."""
        seed_generators(derive_seed(self._seed, *occasion))

    def key(self, number: int) -> ShareKey:
        rank, ranks = self._ranks.data_rank, len(self._ranks.data_peers)
        return ShareKey(number, rank, derive_seed(self._seed, number, rank), ranks)

    def compute(
        self, step: int, slot: int, number: int, open_target: Callable[[], Target] | None
    ) -> Generator[Share, None, tuple[Callable[[], ShareStats], Any]]:
        """Yields the share to the script. Returns its statistics and its stream's cursor.

        No parameter may have a gradient before, and with a target none has one afterwards. On a
        GPU, asking for the statistics waits for the share.
        """
        gradients, collector, key = self.gradients, self.gradients.collector, self.key(number)
        is_collecting = False

        def backward(loss: torch.Tensor, weight: float, last: bool) -> None:
            nonlocal is_collecting
            if weight == 0 and self._ranks.size == 1:  # Other ranks would wait in a collective.
                return
            self.inspect(loss)
            if last and open_target is not None:
                collector.begin(open_target())
                is_collecting = True
            factor = weight * self._state["scale"]
            try:
                (loss if factor == 1 else loss * factor).backward()
            finally:
                collector.stop_taking()
            if is_collecting:
                collector.after_pass()

        self.session.membership.position = Position(step, number)
        batch, cursor = self.source.load(slot, key)
        seed_generators(derive_seed(key.seed, "compute"))
        share = Share(key, batch, backward)
        yield share
        self.has_read_key |= share._has_read_key
        gradients.check_frozen()
        passes = share._close()
        absent = rows = None
        if open_target is not None:
            if not is_collecting:
                collector.begin(open_target())
            absent, rows = collector.finish()
        self.session.membership.position = Position(step)
        return lambda: stats_of(passes)._replace(absent=absent, rows=rows), cursor

    @property
    def ranks_are_in_lockstep(self) -> bool:
        return self._ranks.are_in_lockstep

    @property
    def has_warmed_up(self) -> bool:
        return self._warmed_up_in is not None

    def warm_up(self, step: int, number: int) -> Iterator[Share]:
        """Yields one share that counts for nothing, so that a joiner compiles while none waits."""
        if self._warmed_up_in is None:
            self._warmed_up_in = step
            self.gradients.clear()
            yield from self.compute(step, 0, number, None)
            self.gradients.clear()

    def end_step(self, step: int) -> None:
        if step == self._warmed_up_in:  # The rest of the loop's body may have compiled too.
            self.session.participant.warmed()

    def agree_on_buffers(self, changes: BufferChanges) -> BufferChanges:
        """As under DDP, the data ranks keep the buffers of the first one."""
        ranks = self._ranks
        if ranks.size == 1 or not any(self.session.all_gather(bool(changes))):
            return changes
        first = self.session.all_gather(changes if ranks.data_rank == 0 else None)[
            ranks.data_peers[0]
        ]
        assert first is not None
        return first.with_those_of(changes, ranks.own)

    def set_gradients(self, total: torch.Tensor, stats: ShareStats) -> tuple[ShareStats, bool]:
        """Sets `.grad` from the sum. Returns the stats of all ranks, and whether it is skipped."""
        gradients = self.gradients
        if self._ranks.size > 1:
            stats = self._over_data_ranks(stats)
        self._ranks.average(total)
        divisor = stats.weight * self._state["scale"] / len(self._ranks.data_peers)
        is_finite_here = all(divide(part, divisor) for part in gradients.typed(total))
        finite = all(self.session.all_gather(is_finite_here))
        if finite:
            gradients.install(total, set(stats.absent or ()), stats.rows or {})
        self._update_scale(finite, overflowed=stats.weight > 0)
        return stats, not finite

    def _over_data_ranks(self, stats: ShareStats) -> ShareStats:
        """Merges the ranks' statistics, by parameter names, since each may have some of its own."""
        names, indices, own = self.gradients.names, self.gradients.indices, self._ranks.own
        absent = names if stats.absent is None else [names[index] for index in stats.absent]
        rows = {names[index]: each for index, each in (stats.rows or {}).items()}
        gathered = self.session.all_gather((stats.weight, stats.metrics, absent, rows))

        def seen_from_here(weight: float, metrics: Any, lacked: list[str], had: Any) -> ShareStats:
            lacked = [n for n in lacked if n not in own] + [n for n in absent if n in own]
            had = {n: had[n] for n in had if n not in own} | {n: rows[n] for n in rows if n in own}
            listed = {indices[name]: each for name, each in had.items() if name in indices}
            return ShareStats(weight, metrics, [indices[n] for n in lacked if n in indices], listed)

        return merge(seen_from_here(*gathered[rank]) for rank in self._ranks.data_peers)

    def check_progress(self) -> None:
        if (count := self._state["skipped_in_a_row"]) >= _MAX_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient has not been finite for {count} steps in a row; "
                "lower the learning rate, or look for bad data"
            )

    def _update_scale(self, finite: bool, overflowed: bool) -> None:
        state = self._state
        if finite:
            state.update(good_steps=state["good_steps"] + 1, skipped_in_a_row=0)
            if self._scales_loss and state["good_steps"] % _STEPS_BEFORE_GROWTH == 0:
                state["scale"] = min(state["scale"] * 2, _GREATEST_SCALE)
        elif self._scales_loss and overflowed and state["scale"] > _LEAST_SCALE:
            state.update(scale=state["scale"] / 2, good_steps=0)
        else:
            state["skipped_in_a_row"] += 1
