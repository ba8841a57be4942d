"""Decides which versions of some weights are whole, and which copies their publishers must keep.

It is a state machine without I/O.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MAX_HELD = 2
_MAX_UNFINISHED = 2


class Entry(NamedTuple):
    """One publisher's part of one tensor."""

    shape: tuple[int, ...]
    block: tuple[Sequence[int], Sequence[int]]
    dtype: str
    offset: int


class Manifest(NamedTuple):
    """What one publisher has of one version."""

    stage: int
    stages: int
    entries: Mapping[str, Entry]
    buffer: Any
    """The host and the handle of the buffer that has it."""


@dataclass
class _Version:
    manifests: dict[int, Manifest] = field(default_factory=dict)  # By publisher.
    holds: dict[int, float] = field(default_factory=dict)  # When each lapses.
    _missing: dict[str, int] = field(default_factory=dict)  # In elements, by name.
    _blocks: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)

    def add(self, publisher: int, manifest: Manifest) -> None:
        for other in list(self.manifests.values())[:1]:
            for name in other.entries.keys() & manifest.entries.keys():
                theirs, ours = other.entries[name], manifest.entries[name]
                if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                    raise ValueError(
                        f"{name} is {ours.dtype} {ours.shape} here, and {theirs.dtype} "
                        f"{theirs.shape} at another publisher of this version"
                    )
        self.manifests[publisher] = manifest
        for name, (shape, (start, size), _, _) in manifest.entries.items():
            self._missing.setdefault(name, math.prod(shape))
            if 0 not in size and (name, tuple(start)) not in self._blocks:
                self._blocks.add((name, tuple(start)))
                self._missing[name] -= math.prod(size)

    def remove(self, *publishers: int) -> None:
        if [self.manifests.pop(who) for who in publishers if who in self.manifests]:
            rest, self.manifests, self._missing, self._blocks = self.manifests, {}, {}, set()
            for each in rest.items():
                self.add(*each)

    def missing_part(self) -> str | None:
        """Names something that it lacks, or gives None if it is whole."""
        stages = {manifest.stage for manifest in self.manifests.values()}
        if len(stages) < max((manifest.stages for manifest in self.manifests.values()), default=1):
            return "a stage"
        return next((f"part of {name}" for name, left in self._missing.items() if left), None)


@dataclass
class _Publisher:
    first: int
    last: int = 0
    """This and `first` count the manifests of all publishers."""
    version: int = -1
    has_ended: bool = False


def _overlap(one: Manifest, other: Manifest) -> bool:
    for name in one.entries.keys() & other.entries.keys():
        sides = zip(*one.entries[name].block, *other.entries[name].block, strict=False)
        if all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides):
            return True
    return False


class Versions:
    def __init__(self) -> None:
        self._versions: dict[int, _Version] = {}
        self._publishers: dict[int, _Publisher] = {}
        self._counter = itertools.count()

    def publish(self, version: int, publisher: int, manifest: Manifest, now: float) -> set[int]:
        """Returns the versions that the publisher must keep.

        One that succeeds another, or goes back, has gone on from a checkpoint. What the ended ones
        have published from there on belongs to a history that is undone, and must not be mixed in.
        """
        count = next(self._counter)
        record = self._publishers.setdefault(publisher, _Publisher(count))
        goes_back = version < record.version
        record.last, record.version = count, version
        ended = [
            who
            for who, other in self._publishers.items()
            if other.has_ended and who != publisher and (goes_back or other.last < record.first)
        ]
        if goes_back or any(_overlap(manifest, each) for each in self._manifests_of(ended)):
            self._withdraw(ended, version)
        if version >= max(self._whole(), default=version):
            self._withdraw([publisher] if goes_back else [], version + 1)
            self._versions.setdefault(version, _Version()).add(publisher, manifest)
        self._prune(now)
        return self.kept_by(publisher)

    def end(self, publisher: int) -> None:
        """Notes a publisher's end. Its copies may be readable, since its proc may live on."""
        self._publishers.setdefault(publisher, _Publisher(next(self._counter))).has_ended = True

    def kept_by(self, publisher: int) -> set[int]:
        return {number for number, each in self._versions.items() if publisher in each.manifests}

    def hold(
        self, lease: int, exactly: int | None, at_least: int, now: float, until: float
    ) -> int | None:
        """Gives the version that is now kept for the lease, or None if there is none yet."""
        self._prune(now)
        fit = [n for n in self._whole() if n >= at_least and exactly in (None, n)]
        if sum(bool(each.holds) for each in self._versions.values()) >= _MAX_HELD:
            fit = [number for number in fit if self._versions[number].holds]
        if not fit:
            return None
        self._versions[max(fit)].holds[lease] = until
        return max(fit)

    def renew(self, lease: int, until: float) -> None:
        for each in self._versions.values():
            if lease in each.holds:
                each.holds[lease] = until

    def release(self, lease: int) -> None:
        for each in self._versions.values():
            each.holds.pop(lease, None)

    def forget(self, version: int, publisher: int) -> None:
        """Drops a publisher's part of a version, because its copy cannot be read."""
        if version in self._versions:
            self._versions[version].remove(publisher)

    def is_past(self, version: int) -> bool:
        """Says whether the version is not whole, and never will be."""
        whole = list(self._whole())
        return version not in whole and version < max(whole, default=version)

    def manifests(self, version: int) -> dict[int, Manifest]:
        return self._versions[version].manifests

    def describe(self) -> str:
        states = []
        for number, each in sorted(self._versions.items()):
            if each.manifests:
                state = "is whole" if (part := each.missing_part()) is None else f"lacks {part}"
                states.append(f"version {number} {state}" + " and is being read" * bool(each.holds))
        return ", ".join(states) or "none is published"

    def _whole(self) -> Iterator[int]:
        return (number for number, each in self._versions.items() if each.missing_part() is None)

    def _manifests_of(self, publishers: Sequence[int]) -> Iterator[Manifest]:
        for each in self._versions.values():
            yield from (each.manifests[who] for who in publishers if who in each.manifests)

    def _withdraw(self, publishers: Sequence[int], first_version: int) -> None:
        for number, each in self._versions.items():
            if number >= first_version:
                each.remove(*publishers)

    def _prune(self, now: float) -> None:
        newest = max(self._whole(), default=-1)
        unfinished: collections.Counter[int] = collections.Counter()  # By publisher.
        for number, each in sorted(self._versions.items(), reverse=True):
            each.holds = {lease: until for lease, until in each.holds.items() if until > now}
            if number > newest:
                unfinished.update(each.manifests.keys())
                each.remove(*(who for who in each.manifests if unfinished[who] > _MAX_UNFINISHED))
            if (number < newest or not each.manifests) and not each.holds:
                del self._versions[number]
        for who, record in list(self._publishers.items()):
            if record.has_ended and not self.kept_by(who):
                del self._publishers[who]
