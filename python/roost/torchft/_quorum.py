"""Who takes part in a step, and what the groups tell each other at its end. No I/O."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roost import _core


class ExceptionWithTraceback(Exception):
    """What made a step fail."""

    def __init__(self, error: BaseException) -> None:
        super().__init__("".join(traceback.format_exception(error)))
        self.original_exception = error


class Quorum(NamedTuple):
    epoch: int
    members: list[int]
    """Replicas, in the lighthouse's order."""
    counted: list[int]
    """Those whose tensors are in the sums, in the order of their names."""


def quorum_of(
    epoch: int, voters: Sequence[_core.Voter], healing_in: int | None, limit: int | None
) -> Quorum:
    """Those who joined in the round `healing_in` have yet to load their state."""
    fit = sorted((voter.name, voter.replica) for voter in voters if voter.joined != healing_in)
    return Quorum(
        epoch, [voter.replica for voter in voters], [replica for _, replica in fit[:limit]]
    )


@dataclass
class Step:
    """What lasts from one start_quorum to the next."""

    quorum: Quorum | None = None
    """Bound at its first use, so that a death before then costs no step."""
    error: ExceptionWithTraceback | None = None
    is_broken: bool = False
    """An all-reduce has failed, so the groups are out of step with each other."""
    has_reduced: bool = False
    is_decided: bool = False

    def fail(self, error: BaseException) -> None:
        self.error = self.error or ExceptionWithTraceback(error)

    def abort(self, error: BaseException) -> None:
        self.fail(error)
        self.is_broken = True


class Vote(NamedTuple):
    epoch: int
    is_fine: bool
    is_broken: bool


def combine(votes: Sequence[Vote]) -> Vote:
    epochs, fine, broken = zip(*votes, strict=True)
    is_broken = any(broken) or len(set(epochs)) > 1
    return Vote(epochs[0], all(fine) and not is_broken, is_broken)
