"""Works out the time that each fault cost, by comparing with the speed of undisturbed steps.

Time is measured from one round to the next. A round is a step, or under LocalSGD and DiLoCo all
the steps that one sync logs. Its work is the number of its shares.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from roost.dashboard._timeline import Timeline

_ROUNDS_IN_BASELINE = 200


class Baseline(NamedTuple):
    """The speed of the job without faults."""

    seconds_per_work: float
    seconds_per_step: float
    seconds_per_round: float


@dataclass(eq=False)
class Incident:
    """A fault and its recovery. It is open until a step has the victim's work again."""

    time: float
    step: int
    """The last step that was logged before the fault."""
    replica: int | None
    fault: Mapping[str, Any]
    recovered: float | None = None
    # These three add up while it is open. Incidents that overlap get equal parts.
    seconds: float = 0
    work: float = 0
    seconds_undone: float = 0
    baseline: Baseline | None = None
    """It is fixed when the incident closes, if there has been an undisturbed round by then."""

    @property
    def victim(self) -> str:
        role = str(self.fault.get("role", "trainer"))
        name = f"host {self.fault.get('host')}" if role == "host" else role
        if self.replica is None:
            return name
        return f"replica {self.replica}" + ("" if role == "trainer" else f" ({name})")


class FaultCosts:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.incidents: list[Incident] = []
        self._open: list[Incident] = []
        self._undisturbed: deque[tuple[float, int, int]] = deque(maxlen=_ROUNDS_IN_BASELINE)
        self._fastest: Baseline | None = None  # It serves if no round was undisturbed.
        self._last_round: float | None = None
        self._last_step = 0
        self._seconds = 0.0
        self._seconds_undone = 0.0  # This counts the resumes that followed no fault.

    def on_fault(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if incident.replica is not None:
            self.on_gone(incident.replica)
        self._open.append(incident)

    def on_gone(self, replica: int) -> None:
        self._close([each for each in self._open if each.replica == replica], None)

    def on_round(self, step: int, time: float, work: int, replicas: Collection[int]) -> None:
        if self._last_round is not None:
            seconds, steps = max(time - self._last_round, 0), max(step - self._last_step, 1)
            self._seconds += seconds
            work *= steps
            if self._open:
                self._charge(seconds, work)
                baseline = Baseline(seconds / work, seconds / steps, seconds)
                self._fastest = min(self._fastest or baseline, baseline)
            else:
                self._undisturbed.append((seconds, work, steps))
        self._last_round, self._last_step = time, step
        if self._open:
            state_of = self._timeline.state_of
            recovered = [
                each
                for each in self._open
                if each.replica is None
                or (each.replica in replicas and state_of(each.replica) == "training")
            ]
            self._close(recovered, time)

    def on_undone(self, steps: int) -> None:
        self._last_step -= steps
        seconds = steps * self._baseline().seconds_per_step
        for incident in self._open:
            incident.seconds_undone += seconds / len(self._open)
        self._seconds_undone += 0 if self._open else seconds

    def on_end(self, time: float, is_finished: bool) -> None:
        stall = 0 if is_finished else self._stall(time)  # After the last step, none is overdue.
        self._seconds += stall
        self._charge(stall, 0)
        self._close(self._open, None)
        self._last_round = None

    def seconds_since_round(self, now: float) -> float:
        return math.inf if self._last_round is None else now - self._last_round

    def is_open(self, incident: Incident) -> bool:
        return incident in self._open

    def per_incident(self, now: float) -> list[float]:
        """Returns the seconds that each incident has cost."""
        current, stall, ongoing = self._baseline(), self._stall(now), set(self._open)
        return [
            max(each.seconds - each.work * (each.baseline or current).seconds_per_work, 0)
            + each.seconds_undone
            + (stall / len(ongoing) if each in ongoing else 0)
            for each in self.incidents
        ]

    def seconds_lost(self, now: float) -> float:
        return sum(self.per_incident(now)) + self._seconds_undone

    def goodput(self, now: float) -> float | None:
        seconds = self._seconds + self._stall(now)
        return max(1 - self.seconds_lost(now) / seconds, 0) if seconds else None

    def _stall(self, now: float) -> float:
        """Returns for how long the next round has been overdue after a fault."""
        if not self._open or self._last_round is None:
            return 0
        return max(now - self._last_round - self._baseline().seconds_per_round, 0)

    def _baseline(self) -> Baseline:
        if not self._undisturbed:
            return self._fastest or Baseline(0, 0, 0)
        seconds, work, steps = map(statistics.median, zip(*self._undisturbed, strict=True))
        return Baseline(seconds / work, seconds / steps, seconds)

    def _charge(self, seconds: float, work: int) -> None:
        for incident in self._open:
            incident.seconds += seconds / len(self._open)
            incident.work += work / len(self._open)

    def _close(self, incidents: list[Incident], recovered: float | None) -> None:
        if incidents:
            baseline = self._baseline() if self._undisturbed else None
            for incident in incidents:
                incident.recovered, incident.baseline = recovered, baseline
            self._open = [each for each in self._open if each not in incidents]
