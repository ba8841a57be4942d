"""One step of training, and the shares that it is made of."""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roost.ft._errors import DivergedError


@dataclass(frozen=True)
class ShareKey:
    """All that a share's batch may depend on."""

    number: int
    """Counts the shares of the whole run, from 0."""
    data_rank: int
    seed: int
    """Derived from the run's seed and the other two."""


class ShareNote(NamedTuple):
    """What every replica learns of a share, beside its gradient."""

    weight: float
    metrics: dict[str, tuple[float, float]]
    """For each, its sum times weights, and those weights."""
    absent: list[int]
    """The parameters that got no gradient."""
    fingerprint: bytes
    """Of the weights that the share was computed with."""


class Share:
    """A numbered piece of a step's batch."""

    def __init__(self, key: ShareKey, batch: Any) -> None:
        self.key = key
        self.number = key.number
        self.batch = batch
        self._weight = 0.0
        self._metrics: dict[str, tuple[float, float]] = {}
        self._open = True

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor = 1,
        last: bool = True,
        **metrics: float | torch.Tensor,
    ) -> None:
        """Adds the gradient of `loss`, which is a mean over `weight` items.

        `last=False` says that another backward follows in this share. `metrics` are averaged with
        the same weights, into `step.metrics`.
        """
        if not self._open:
            raise RuntimeError(
                f"share {self.number} has had its last backward; pass last=False to all but that"
            )
        weight = _number(weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"the weight must be finite and not negative, not {weight}")
        self._open = not last
        if weight == 0:  # A mean over nothing is NaN, and must not spoil the step.
            return
        (loss * weight).backward()  # type: ignore[no-untyped-call]
        self._weight += weight
        for name, value in {"loss": loss, **metrics}.items():
            total, weights = self._metrics.get(name, (0.0, 0.0))
            self._metrics[name] = (total + _number(value) * weight, weights + weight)

    def _close(self, absent: list[int], fingerprint: bytes) -> bytes:
        if self._open and not self._metrics:
            raise RuntimeError(
                f"share {self.number} ended without share.backward(loss); call that in place of "
                "loss.backward(), with weight=0 to leave a share out"
            )
        self._open = False
        return pickle.dumps(tuple(ShareNote(self._weight, self._metrics, absent, fingerprint)))


def _number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def merge_notes(notes: list[bytes]) -> ShareNote:
    """Sums in the order of the shares, so that every replica gets the same bits."""
    shares = [ShareNote(*pickle.loads(note)) for note in notes]
    if len({share.fingerprint for share in shares}) > 1:
        raise DivergedError(
            "the replicas' weights differ. Give the Replica all that outlives a step as its state "
            "(optimizer, scheduler), and update the weights on every replica alike, after the "
            "loop over step.shares()"
        )
    metrics: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for share in shares:
        for name, (total, weight) in share.metrics.items():
            metrics[name] = (metrics[name][0] + total, metrics[name][1] + weight)
    absent = set(shares[0].absent).intersection(*(share.absent for share in shares))
    weight = math.fsum(share.weight for share in shares)
    return ShareNote(weight, dict(metrics), sorted(absent), shares[0].fingerprint)


@dataclass(frozen=True)
class StepOutcome:
    metrics: dict[str, float]
    committed: range
    leader: bool
    skipped: bool


class Step:
    """One update. Its outcome can be read once the loop over `shares()` has ended."""

    def __init__(self, number: int, run: Callable[[Step], Iterator[Share]]) -> None:
        self.number = number
        self._run = run
        self._begun = False
        self._outcome: StepOutcome | None = None

    def shares(self) -> Iterator[Share]:
        """This replica's part of the step, which grows if a peer dies.

        It ends when the step is committed, with the agreed mean gradient in `.grad`.
        """
        if self._begun:
            raise RuntimeError(f"the shares of step {self.number} can be gone through only once")
        self._begun = True
        return self._run(self)

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means, over all replicas, of `loss` and the metrics given to `backward`."""
        return self._committed().metrics

    @property
    def committed(self) -> range:
        """The numbers of the shares in the update."""
        return self._committed().committed

    @property
    def leader(self) -> bool:
        """True on one replica of the job."""
        return self._committed().leader

    @property
    def skipped(self) -> bool:
        """The gradient was not finite, or had no weight, so every `.grad` is None."""
        return self._committed().skipped

    def _committed(self) -> StepOutcome:
        if self._outcome is None:
            raise RuntimeError(
                f"step {self.number} is not committed until the loop over step.shares() has run "
                "to its end"
            )
        return self._outcome
