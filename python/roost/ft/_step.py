"""One step of training, and the shares that it is made of."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost._run.events import Measured
from roost.ft._data.keys import ShareKey

Pass = tuple[float, dict[str, float | torch.Tensor]]
"""The weight of one backward pass, and its loss and metrics."""


class ShareStats(NamedTuple):
    """What one share or several have given, beside the gradient."""

    weight: float
    metrics: dict[str, tuple[float, float]]
    """For each name, the weighted sum of its values, and the sum of those weights."""
    absent: list[int] | None
    """The indices of the parameters that got no gradient. None stands for all."""
    rows: dict[int, list[int]] | None = None
    """The rows that each sparse gradient has."""

    def means(self) -> dict[str, float]:
        return {"loss": math.nan} | {name: s / weight for name, (s, weight) in self.metrics.items()}


def merge(all_stats: Iterable[ShareStats]) -> ShareStats:
    """Sums in the given order, so that every replica gets the same bits."""
    weights: list[float] = []
    metrics: dict[str, tuple[float, float]] = {}
    absent: set[int] | None = None
    rows: dict[int, set[int]] = {}
    for stats in all_stats:
        weights.append(stats.weight)
        for name, (total, weight) in stats.metrics.items():
            so_far = metrics.get(name, (0.0, 0.0))
            metrics[name] = (so_far[0] + total, so_far[1] + weight)
        if stats.absent is not None:
            absent = set(stats.absent) if absent is None else absent.intersection(stats.absent)
        for index, numbers_of_rows in (stats.rows or {}).items():
            rows.setdefault(index, set()).update(numbers_of_rows)
    listed = {index: sorted(each) for index, each in rows.items()}
    return ShareStats(
        math.fsum(weights), metrics, None if absent is None else sorted(absent), listed
    )


class Share:
    """A numbered piece of a step's batch. `Step.shares` yields these.

    Attributes:
        batch: What the Replica's `data` or `streams` gave for this share, or None without them.
    """

    def __init__(
        self, key: ShareKey, batch: Any, backward: Callable[[torch.Tensor, float, bool], None]
    ) -> None:
        self._key = key
        self._has_read_key = False
        self.batch = batch
        self._backward = backward
        self._passes: list[Pass] = []
        self._open = True
        self._used = False

    @property
    def key(self) -> ShareKey:
        """All that this share's batch may depend on."""
        self._has_read_key = True
        return self._key

    @property
    def number(self) -> int:
        """Counts the shares of the whole run, from 0."""
        return self.key.number

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor = 1,
        last: bool = True,
        **metrics: float | torch.Tensor,
    ) -> None:
        """Adds the gradient of `loss` to the step. Call it in place of `loss.backward()`.

        The step's gradient is the weighted mean over all calls, also over those of one share.

        Args:
            loss: A mean over the share's items.
            weight: The number of those items, such as tokens. 0 leaves the share out.
            last: False says that another backward follows in this share.
            **metrics: Numbers that are averaged with the same weights, into `step.metrics`.
        """
        if not self._open:
            raise RuntimeError(
                f"share {self.number} has had its last backward; pass last=False to all but that"
            )
        weight = _number(weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"the weight must be finite and not negative, not {weight}")
        self._open, self._used = not last, True
        if weight > 0:  # A mean over nothing is NaN, and must not fail the step.
            values = {name: _kept(value) for name, value in {"loss": loss, **metrics}.items()}
            self._passes.append((weight, values))
        self._backward(loss, weight, last)

    def _close(self) -> list[Pass]:
        if not self._used:
            raise RuntimeError(
                f"share {self.number} ended without share.backward(loss); call that in place of "
                "loss.backward(), with weight=0 to leave a share out"
            )
        self._open = False
        return self._passes


def stats_of(passes: Iterable[Pass]) -> ShareStats:
    return merge(
        ShareStats(weight, {k: (_number(v) * weight, weight) for k, v in values.items()}, None)
        for weight, values in passes
    )


def _kept(value: float | torch.Tensor) -> float | torch.Tensor:
    """A number on a GPU is read only after the step's last share, so that the host runs ahead."""
    if type(value) is torch.Tensor and not value.is_cpu and value.numel() == 1:
        return value.detach().clone()
    return _number(value)


def _number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _check_loggable(name: str, value: object) -> None:
    if name in ("loss", "participants"):
        raise ValueError(f"Roost logs {name!r} itself; give step.log another name")
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise TypeError(f"step.log takes single numbers, and {name} has {value.numel()}")
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"step.log takes numbers, and {name} is a {type(value).__name__}")


@dataclass(frozen=True)
class StepOutcome:
    metrics: dict[str, float]
    committed: Sequence[int]
    leader: bool
    skipped: bool


class Step:
    """One update of the weights. `Replica.steps` yields these.

    Its outcome can be read once the loop over `shares()` has ended.

    Attributes:
        number: Counts the steps of the whole run, from 1.
        replaying: Whether this replica is catching up, and so computes nothing that counts.
    """

    def __init__(
        self,
        number: int,
        replaying: bool,
        run: Callable[[Step, int | None], Iterator[Share]],
        report: Callable[[Measured], None],
    ) -> None:
        self.number = number
        self.replaying = replaying
        self._run = run
        self._report = report
        self._begun = False
        self._outcome: StepOutcome | None = None
        self._on_leader: Callable[[bool], None] = lambda leads: None

    def shares(self, count: int | None = None) -> Iterator[Share]:
        """Yields this replica's part of the step, which grows if a peer dies.

        The loop ends when the step is committed, with the agreed mean gradient in `.grad`. With
        `count`, the whole step has that many shares rather than all.
        """
        if self._begun:
            raise RuntimeError(f"the shares of step {self.number} can be gone through only once")
        self._begun = True
        return self._run(self, count)

    def log(self, /, **values: float | torch.Tensor | None) -> None:
        """Adds the leader's numbers to this step in the event log, and waits for nobody.

        Call it on every replica, after the loop over `shares()`. A None is left out.
        """
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():  # Everywhere, so that a mistake does not hang on luck.
            _check_loggable(name, value)
        if self._committed().leader and given:
            self._report(Measured(self.number, {name: _number(v) for name, v in given.items()}))

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means, over all replicas, of `loss` and the metrics given to `backward`."""
        return self._committed().metrics

    @property
    def committed(self) -> Sequence[int]:
        """The numbers of the shares in the update."""
        return self._committed().committed

    @property
    def leader(self) -> bool:
        """Whether this is the one proc of the job that should print and log for this step."""
        self._on_leader(leads := self._committed().leader)
        return leads

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite or had no weight, so that every `.grad` is None."""
        return self._committed().skipped

    def _committed(self) -> StepOutcome:
        if self._outcome is None:
            raise RuntimeError(
                f"step {self.number} is not committed until the loop over step.shares() has run "
                "to its end"
            )
        return self._outcome
