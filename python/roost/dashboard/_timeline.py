"""Records the state that each replica was in, and when."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

State = Literal["training", "starting", "healing", "dead"]
STATES: tuple[State, ...] = ("training", "starting", "healing", "dead")
"""They are ordered from the best to the worst."""


class Span(NamedTuple):
    start: float
    end: float
    state: State


class Timeline:
    def __init__(self) -> None:
        # The state None means that the replica is not in the job.
        self._changes: dict[int, list[tuple[float, State | None]]] = {}
        self._joining: set[int] = set()  # These are starting or healing.
        self._just_died: set[int] = set()  # Their work may still be in the next step.
        self._has_stepped = False  # This is reset when the job ends or resumes.

    def replicas(self) -> list[int]:
        return sorted(self._changes)

    def state_of(self, replica: int) -> State | None:
        return self._changes[replica][-1][1] if replica in self._changes else None

    def spans(self, replica: int, now: float) -> list[Span]:
        changes = self._changes[replica]
        ends = [*(time for time, _ in changes[1:]), max(now, changes[-1][0])]
        return [
            Span(start, end, state)
            for (start, state), end in zip(changes, ends, strict=True)
            if state is not None
        ]

    def enter(self, replica: int, state: State | None, time: float) -> None:
        changes = self._changes.setdefault(replica, [])
        if not changes:
            changes.append((time, state))
        elif changes[-1][1] != state:  # The hosts of a detached job have clocks of their own.
            changes.append((max(time, changes[-1][0]), state))
        self._joining.discard(replica)
        if state in ("starting", "healing"):
            self._joining.add(replica)
        elif state == "dead" and self._has_stepped:
            self._just_died.add(replica)

    def on_joining(self, replica: int, time: float) -> None:
        """Before the first step, a replica that fetches the weights still counts as starting."""
        if self._has_stepped and self.state_of(replica) == "starting":
            self.enter(replica, "healing", time)

    def on_step(self, replicas: Iterable[int], time: float) -> None:
        if self._joining:
            for replica in self._joining.intersection(replicas) - self._just_died:
                self.enter(replica, "training", time)
        self._just_died.clear()
        self._has_stepped = True

    def on_resumed(self) -> None:
        self._just_died.clear()
        self._has_stepped = False

    def on_end(self, time: float) -> None:
        for replica in self._changes:
            self.enter(replica, None, time)
        self.on_resumed()
