"""Decides when a host is replaced, alike for all schedulers. It does no I/O and reads no clock.

A job has a fixed number of *slots*, one for each host that it asked for. Each try at running a host
in a slot is an *instance*, and each replacement begins a new *generation* of that slot. Decisions
depend on the scheduler's latest listing, so a controller that has missed events still gets them
right.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from roost.actor._workers import Host

RETRY_SECONDS = 60  # Between two starts in one slot, so that a broken job floods no queue.


class State(enum.Enum):
    STARTING = enum.auto()
    UP = enum.auto()
    LEAVING = enum.auto()
    """It may still be used, but the scheduler has stopped counting on it."""
    ENDED = enum.auto()
    FAILED = enum.auto()
    """It ended before it was up, and the scheduler will not try again."""


@dataclass(frozen=True)
class Instance:
    slot: int
    generation: int
    id: Hashable
    """What the scheduler knows it by."""
    state: State
    machine: str | None = None
    """None while it has none, and for a failure that was not the machine's fault."""
    host: Host | None = None
    """Where it listens, or did."""
    reason: str = ""
    """Why it has failed."""

    @property
    def is_live(self) -> bool:
        return self.state in (State.STARTING, State.UP)


@dataclass(frozen=True)
class StartHost:
    slot: int


@dataclass(frozen=True)
class EndHost:
    instance: Instance


@dataclass(frozen=True)
class Warn:
    text: str


@dataclass
class _Request:
    """The wish for a new host in one slot. It stands until one is up."""

    old: Instance
    must_move: bool
    """Until Roost has started a successor, only one on a good machine will do."""
    is_queued: bool = False
    not_before: float = 0
    last_failure: Hashable = None


class Replacements:
    def __init__(self) -> None:
        self.avoided: set[str] = set()
        """The machines on which no host is to start."""
        self._requests: dict[int, _Request] = {}

    @property
    def wanted(self) -> frozenset[int]:
        """The slots that have an open request."""
        return frozenset(self._requests)

    def request(self, old: Instance, *, avoid: bool = False) -> None:
        """Asks for a successor once `old` is not up, or at once if its machine is avoided."""
        is_newly_avoided = avoid and old.machine is not None and old.machine not in self.avoided
        if is_newly_avoided:
            self.avoided.add(str(old.machine))
        if is_newly_avoided or old.slot not in self._requests:
            self._requests[old.slot] = _Request(old, must_move=avoid)

    def decide(
        self, slots: Sequence[Sequence[Instance]], now: float
    ) -> Iterator[StartHost | EndHost | Warn]:
        """Takes the instances of each slot, the newest first."""
        for slot, instances in enumerate(slots):
            current = [each for each in instances if each.generation == instances[0].generation]
            # A scheduler may start a successor of its own just as Roost does, or start one late.
            yield from (EndHost(each) for each in instances[len(current) :] if each.is_live)
            if slot in self._requests:
                yield from self._advance(self._requests[slot], current, now)

    def started(self, slot: int, now: float, *, is_queued: bool) -> None:
        request = self._requests[slot]
        request.must_move = False  # Whatever comes of it counts: a job may be pinned to a machine.
        request.is_queued, request.not_before = is_queued, now + RETRY_SECONDS

    def refused(self, slot: int, now: float, reason: str) -> Warn:
        self._requests[slot].not_before = now + RETRY_SECONDS
        return _no_host_yet(self._requests[slot].old, reason)

    def _advance(
        self, request: _Request, instances: Sequence[Instance], now: float
    ) -> Iterator[StartHost | Warn]:
        slot = request.old.slot
        if usable := [each for each in instances if self._is_usable(each, request)]:
            if any(each.state is State.UP and each.id != request.old.id for each in usable):
                del self._requests[slot]
            return
        for each in instances:
            if each.state is State.FAILED and each.id != request.last_failure:
                request.last_failure = each.id
                self.avoided.update(filter(None, [each.machine]))
                if not request.is_queued:  # Trying the job's next machine burdens no queue.
                    request.not_before = now
                yield _no_host_yet(request.old, each.reason)
        if now >= request.not_before:
            yield StartHost(slot)

    def _is_usable(self, instance: Instance, request: _Request) -> bool:
        # One that has no machine yet might get the bad one.
        may_be_misplaced = instance.machine is None or instance.machine in self.avoided
        return instance.is_live and not (request.must_move and may_be_misplaced)


def _no_host_yet(old: Instance, reason: str) -> Warn:
    name = f"host {old.slot}" if old.host is None else old.host.name
    return Warn(f"no host yet in place of {name}: {reason}")
