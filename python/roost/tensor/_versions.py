"""Which versions of some weights are whole, and which copies their publishers must keep.

A state machine without I/O.
"""

from __future__ import annotations

import collections
import itertools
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

    def remove(self, *publishers: int) -> None:
        if [self.offers.pop(who) for who in publishers if who in self.offers]:
            rest, self.offers, self._missing, self._blocks = self.offers, {}, {}, set()
            for each in rest.items():
                self.add(*each)

    def lack(self) -> str | None:
        """None if it is whole."""
        stages = {offer.stage for offer in self.offers.values()}
        if len(stages) < max((offer.stages for offer in self.offers.values()), default=1):
            return "a stage"
        return next((f"part of {name}" for name, left in self._missing.items() if left), None)


@dataclass
class _Publisher:
    first: int
    last: int = 0
    """Both count the offers of all publishers."""
    version: int = -1
    has_ended: bool = False


def _overlap(one: Offer, other: Offer) -> bool:
    for name in one.entries.keys() & other.entries.keys():
        sides = zip(*one.entries[name].block, *other.entries[name].block, strict=False)
        if all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides):
            return True
    return False


class Versions:
    def __init__(self) -> None:
        self._versions: dict[int, _Version] = {}
        self._publishers: dict[int, _Publisher] = {}
        self._offers = itertools.count()

    def offer(self, version: int, publisher: int, offer: Offer, now: float) -> set[int]:
        """Returns the versions that the publisher must keep.

        One that succeeds another, or goes back, has gone on from a checkpoint. What the ended ones
        have published from there on belongs to a history that is undone, and must not be mixed in.
        """
        count = next(self._offers)
        record = self._publishers.setdefault(publisher, _Publisher(count))
        goes_back = version < record.version
        record.last, record.version = count, version
        ended = [
            who
            for who, other in self._publishers.items()
            if other.has_ended and who != publisher and (goes_back or other.last < record.first)
        ]
        if goes_back or any(_overlap(offer, each) for each in self._offers_of(ended)):
            self._withdraw(ended, version)
        if version >= max(self._whole(), default=version):
            self._withdraw([publisher] if goes_back else [], version + 1)
            self._versions.setdefault(version, _Version()).add(publisher, offer)
        self._prune(now)
        return self.kept_by(publisher)

    def end(self, publisher: int) -> None:
        """Its copies may still be readable, since its proc may live on."""
        self._publishers.setdefault(publisher, _Publisher(next(self._offers))).has_ended = True

    def kept_by(self, publisher: int) -> set[int]:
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

    def _offers_of(self, publishers: Sequence[int]) -> Iterator[Offer]:
        for each in self._versions.values():
            yield from (each.offers[who] for who in publishers if who in each.offers)

    def _withdraw(self, publishers: Sequence[int], first_version: int) -> None:
        for number, each in self._versions.items():
            if number >= first_version:
                each.remove(*publishers)

    def _prune(self, now: float) -> None:
        newest = max(self._whole(), default=-1)
        unfinished: collections.Counter[int] = collections.Counter()  # By publisher.
        for number, each in sorted(self._versions.items(), reverse=True):
            each.holds = {ticket: until for ticket, until in each.holds.items() if until > now}
            if number > newest:
                unfinished.update(each.offers.keys())
                each.remove(*(who for who in each.offers if unfinished[who] > _MOST_UNFINISHED))
            if (number < newest or not each.offers) and not each.holds:
                del self._versions[number]
        for who, record in list(self._publishers.items()):
            if record.has_ended and not self.kept_by(who):
                del self._publishers[who]
