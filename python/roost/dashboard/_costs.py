"""The time that each fault cost, measured against the pace of undisturbed steps."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from roost.dashboard._lanes import Lanes

_BEATS_IN_PACE = 200


class Pace(NamedTuple):
    seconds_per_work: float
    seconds_per_step: float
    seconds_per_beat: float


@dataclass(eq=False)
class Incident:
    """A fault, until its victim's work is in a step again."""

    time: float
    step: int
    """The last one that was logged before it."""
    replica: int | None
    fault: Mapping[str, Any]
    recovered: float | None = None
    # Incidents that overlap have equal parts of these.
    seconds: float = 0
    work: float = 0
    seconds_undone: float = 0
    pace: Pace | None = None
    """Fixed at its end, if there had been an undisturbed step."""

    @property
    def victim(self) -> str:
        role = str(self.fault.get("role", "trainer"))
        name = f"host {self.fault.get('host')}" if role == "host" else role
        if self.replica is None:
            return name
        return f"replica {self.replica}" + ("" if role == "trainer" else f" ({name})")


class Costs:
    """A beat is a step, or under DiLoCo all the steps that one sync, or some quick ones, log."""

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self._open: list[Incident] = []
        self._undisturbed: deque[tuple[float, int, int]] = deque(maxlen=_BEATS_IN_PACE)
        self._quickest: Pace | None = None  # The measure, in a run with no undisturbed step.
        self._last_beat: float | None = None
        self._last_step = 0
        self._seconds = 0.0
        self._seconds_undone = 0.0  # By resumes that followed no fault.

    def on_fault(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if incident.replica is not None:
            self.on_gone(incident.replica)
        self._open.append(incident)

    def on_gone(self, replica: int) -> None:
        self._close([each for each in self._open if each.replica == replica], None)

    def on_beat(
        self, step: int, time: float, work: int, replicas: Collection[int], lanes: Lanes
    ) -> None:
        if self._last_beat is not None:
            seconds, steps = max(time - self._last_beat, 0), max(step - self._last_step, 1)
            self._seconds += seconds
            work *= steps
            if self._open:
                self._charge(seconds, work)
                pace = Pace(seconds / work, seconds / steps, seconds)
                self._quickest = min(self._quickest or pace, pace)
            else:
                self._undisturbed.append((seconds, work, steps))
        self._last_beat, self._last_step = time, step
        if self._open:
            over = [
                each
                for each in self._open
                if each.replica is None
                or (each.replica in replicas and lanes.state_of(each.replica) == "training")
            ]
            self._close(over, time)

    def on_undone(self, steps: int) -> None:
        self._last_step -= steps
        seconds = steps * self._pace().seconds_per_step
        for incident in self._open:
            incident.seconds_undone += seconds / len(self._open)
        self._seconds_undone += 0 if self._open else seconds

    def on_end(self, time: float, is_finished: bool) -> None:
        stall = 0 if is_finished else self._stall(time)  # After the last step, none is overdue.
        self._seconds += stall
        self._charge(stall, 0)
        self._close(self._open, None)
        self._last_beat = None

    def seconds_since_beat(self, now: float) -> float:
        return math.inf if self._last_beat is None else now - self._last_beat

    def is_open(self, incident: Incident) -> bool:
        return incident in self._open

    def each(self, now: float) -> list[float]:
        """The seconds that each incident has cost."""
        usual, stall, unsettled = self._pace(), self._stall(now), set(self._open)
        return [
            max(each.seconds - each.work * (each.pace or usual).seconds_per_work, 0)
            + each.seconds_undone
            + (stall / len(unsettled) if each in unsettled else 0)
            for each in self.incidents
        ]

    def seconds_lost(self, now: float) -> float:
        return sum(self.each(now)) + self._seconds_undone

    def goodput(self, now: float) -> float | None:
        seconds = self._seconds + self._stall(now)
        return max(1 - self.seconds_lost(now) / seconds, 0) if seconds else None

    def _stall(self, now: float) -> float:
        """For how long the next step has been overdue, after a fault."""
        if not self._open or self._last_beat is None:
            return 0
        return max(now - self._last_beat - self._pace().seconds_per_beat, 0)

    def _pace(self) -> Pace:
        if not self._undisturbed:
            return self._quickest or Pace(0, 0, 0)
        seconds, work, steps = map(statistics.median, zip(*self._undisturbed, strict=True))
        return Pace(seconds / work, seconds / steps, seconds)

    def _charge(self, seconds: float, work: int) -> None:
        for incident in self._open:
            incident.seconds += seconds / len(self._open)
            incident.work += work / len(self._open)

    def _close(self, incidents: list[Incident], recovered: float | None) -> None:
        if incidents:
            pace = self._pace() if self._undisturbed else None
            for incident in incidents:
                incident.recovered, incident.pace = recovered, pace
            self._open = [each for each in self._open if each not in incidents]
