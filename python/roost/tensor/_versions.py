"""Which versions of some weights are whole, and which copies their publishers must keep.

A state machine without I/O.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_HELD = 2
_MOST_UNFINISHED = 2


class Entry(NamedTuple):
    """One publisher's part of one tensor."""

    shape: tuple[int, ...]
    block: tuple[Sequence[int], Sequence[int]]
    dtype: str
    offset: int


class Offer(NamedTuple):
    stage: int
    stages: int
    entries: Mapping[str, Entry]
    place: Any
    """Of the buffer."""


@dataclass
class _Version:
    offers: dict[int, Offer] = field(default_factory=dict)  # By publisher.
    holds: dict[int, float] = field(default_factory=dict)  # When each lapses.
    _missing: dict[str, int] = field(default_factory=dict)  # Elements.
    _blocks: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)

    def add(self, publisher: int, offer: Offer) -> None:
        for other in list(self.offers.values())[:1]:
            for name in other.entries.keys() & offer.entries.keys():
                theirs, ours = other.entries[name], offer.entries[name]
                if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                    raise ValueError(
                        f"{name} is {ours.dtype} {ours.shape} here, and {theirs.dtype} "
                        f"{theirs.shape} at another publisher of this version"
                    )
        self.offers[publisher] = offer
        for name, (shape, (start, size), _, _) in offer.entries.items():
            self._missing.setdefault(name, math.prod(shape))
            if 0 not in size and (name, tuple(start)) not in self._blocks:
                self._blocks.add((name, tuple(start)))
                self._missing[name] -= math.prod(size)

    def remove(self, publisher: int) -> None:
        if self.offers.pop(publisher, None) is not None:
            rest, self.offers, self._missing, self._blocks = self.offers, {}, {}, set()
            for each in rest.items():
                self.add(*each)

    def lack(self) -> str | None:
        """None if it is whole."""
        stages = {offer.stage for offer in self.offers.values()}
        if len(stages) < max((offer.stages for offer in self.offers.values()), default=1):
            return "a stage"
        return next((f"part of {name}" for name, left in self._missing.items() if left), None)


class Versions:
    def __init__(self) -> None:
        self._versions: dict[int, _Version] = {}

    def offer(self, version: int, publisher: int, offer: Offer, now: float) -> set[int]:
        """Returns the versions that the publisher must keep."""
        if version >= max(self._whole(), default=version):
            self._versions.setdefault(version, _Version()).add(publisher, offer)
        self._prune(now)
        return {number for number, each in self._versions.items() if publisher in each.offers}

    def hold(
        self, ticket: int, exactly: int | None, at_least: int, now: float, until: float
    ) -> int | None:
        """Gives the version that is now kept for the ticket, or None if there is none yet."""
        self._prune(now)
        fit = [n for n in self._whole() if n >= at_least and exactly in (None, n)]
        if sum(bool(each.holds) for each in self._versions.values()) >= _MOST_HELD:
            fit = [number for number in fit if self._versions[number].holds]
        if not fit:
            return None
        self._versions[max(fit)].holds[ticket] = until
        return max(fit)

    def renew(self, ticket: int, until: float) -> None:
        for each in self._versions.values():
            if ticket in each.holds:
                each.holds[ticket] = until

    def release(self, ticket: int) -> None:
        for each in self._versions.values():
            each.holds.pop(ticket, None)

    def forget(self, version: int, publisher: int) -> None:
        """Its copy cannot be read."""
        if version in self._versions:
            self._versions[version].remove(publisher)

    def is_past(self, version: int) -> bool:
        """It is not whole, and will not be."""
        whole = list(self._whole())
        return version not in whole and version < max(whole, default=version)

    def offers(self, version: int) -> dict[int, Offer]:
        return self._versions[version].offers

    def describe(self) -> str:
        states = (
            f"{number} {'is whole' if (lack := each.lack()) is None else f'lacks {lack}'}"
            + " and is being read" * bool(each.holds)
            for number, each in sorted(self._versions.items())
            if each.offers
        )
        return ", ".join(f"version {state}" for state in states) or "none is published"

    def _whole(self) -> Iterator[int]:
        return (number for number, each in self._versions.items() if each.lack() is None)

    def _prune(self, now: float) -> None:
        newest = max(self._whole(), default=-1)
        unfinished = sorted(number for number in self._versions if number > newest)
        kept = {newest, *unfinished[-_MOST_UNFINISHED:]}
        for number, each in list(self._versions.items()):
            each.holds = {ticket: until for ticket, until in each.holds.items() if until > now}
            if number not in kept and not each.holds:
                del self._versions[number]
