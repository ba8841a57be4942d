"""What the controller knows of a running job, built from its events. No I/O."""

from __future__ import annotations

import enum
import math
import statistics
from collections import deque

from roost._core import ReplicaOutcome
from roost._run.events import Committed, Fault, Joined, Resumed, Retired


class State(enum.Enum):
    STARTING = "starting"
    HEALING = "healing"
    TRAINING = "training"
    DOWN = "down"
    WAITING = "waiting"  # For a host.
    FINISHED = "finished"
    LATE = "late"
    LEFT = "left"
    ABANDONED = "abandoned"


_RETIRED = (State.FINISHED, State.LATE, State.LEFT, State.ABANDONED)
# A step whose every report was lost must not hold back the log for good.
_MAX_STEPS_AHEAD = 64


class Progress:
    def __init__(self, replicas: int) -> None:
        self.states = dict.fromkeys(range(replicas), State.STARTING)
        self.step = 0
        self.last: Committed | None = None
        self.faults = 0
        self.min_replicas = 1
        self.unsurvived: list[Fault] = []
        """The faults after which no step has been committed, the first cause first."""
        self.reached = dict.fromkeys(range(replicas), -1)
        """The last step that each replica's current trainer is known to have."""
        self._seconds_lost = 0.0
        self._reports_late = False

        self._early: dict[int, Committed] = {}
        self._last_time = 0.0
        self._resumed_at = 0
        self._first_epoch = 0
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)  # Seconds and weight.
        self._undisturbed: deque[float] = deque(maxlen=200)
        self._disturbed: list[float] = []  # Until there are steps to compare them with.
        self._fault_in_step = False
        self._recovering: set[int] = set()

    @property
    def may_have_trained(self) -> bool:
        return self.step > 0 or self._reports_late

    @property
    def loss(self) -> float | None:
        return None if self.last is None or math.isnan(self.last.loss) else self.last.loss

    @property
    def weight_per_second(self) -> float | None:
        seconds = sum(seconds for seconds, _ in self._recent)
        return sum(weight for _, weight in self._recent) / seconds if seconds else None

    @property
    def seconds_lost(self) -> float:
        # In a run where no step was undisturbed, the quickest one is the measure.
        unsettled = sum(self._disturbed) - len(self._disturbed) * min(self._disturbed, default=0)
        return max(self._seconds_lost + unsettled, 0.0)

    def replicas_in(self, *states: State) -> list[int]:
        return [replica for replica, state in self.states.items() if state in states]

    def active(self) -> list[int]:
        return [replica for replica, state in self.states.items() if state not in _RETIRED]

    def is_undone(self, epoch: int) -> bool:
        """For a report that was held up on its way, while the job resumed."""
        return 0 < epoch < self._first_epoch

    def add_replica(self) -> int:
        replica = len(self.states)
        self.states[replica], self.reached[replica] = State.WAITING, -1
        return replica

    def set_state(self, replica: int, state: State) -> None:
        self.states[replica], self.reached[replica] = state, -1

    def restore_step(self, step: Committed, then: float) -> None:
        self.step, self.last, self._last_time = step.step, step, then
        for replica in step.replicas:
            if self.states.get(replica) is State.HEALING:
                self.states[replica] = State.TRAINING

    def on_placed(self, replica: int) -> None:
        self.set_state(replica, State.HEALING)

    def on_resumed(self, resumed: Resumed) -> None:
        self.step, self._resumed_at = resumed.reported, resumed.step
        self._first_epoch = resumed.epoch
        self._early.clear()

    def on_trainer_started(self, replica: int) -> None:
        if self.states.get(replica, State.DOWN) is State.DOWN:
            self.set_state(replica, State.HEALING)

    def on_joined(self, joined: Joined) -> bool:
        """Whether it was a recovery, rather than the first weights being handed round."""
        self.states[joined.replica] = State.TRAINING
        self.reached[joined.replica] = joined.step
        self._reports_late = joined.reports_late
        is_start = joined.step == self._resumed_at and joined.replica not in self._recovering
        return bool(joined.donors) and not is_start

    def on_fault(self, fault: Fault) -> None:
        self.faults += 1
        self._fault_in_step = True
        if len(self.unsurvived) < 100:
            self.unsurvived.append(fault)
        if fault.replica is not None and self.states[fault.replica] not in _RETIRED:
            self.states[fault.replica] = State.WAITING if fault.role == "host" else State.DOWN
            self.reached[fault.replica] = -1
            self._recovering.add(fault.replica)

    def on_retired(self, retired: Retired) -> None:
        if retired.how is ReplicaOutcome.DISPLACED:
            self.set_state(retired.replica, State.WAITING)
        else:
            self.states[retired.replica] = State[retired.how.name]
        self._recovering.discard(retired.replica)

    def on_committed(self, report: Committed, now: float) -> list[Committed]:
        """The steps that are news, each once and in order."""
        if self.is_undone(report.epoch):
            return []
        self.reached[report.reporter] = report.step
        if report.step > self.step:
            self._early.setdefault(report.step, report)
        news = []
        while self.step + 1 in self._early or len(self._early) > _MAX_STEPS_AHEAD:
            news.append(self._early.pop(min(self._early)))
            self._count(news[-1], now)
        return news

    def _count(self, step: Committed, now: float) -> None:
        if self.last is not None:
            seconds = now - self._last_time
            self._recent.append((seconds, step.weight))
            disturbed = self._fault_in_step or self._recovering
            (self._disturbed if disturbed else self._undisturbed).append(seconds)
        if self._disturbed and self._undisturbed:
            usual = statistics.median(self._undisturbed)
            self._seconds_lost += sum(seconds - usual for seconds in self._disturbed)
            self._disturbed.clear()
        self.step, self.last, self._last_time = step.step, step, now
        # Only the leader reports it, but each voter has it.
        self.reached.update(dict.fromkeys(self.replicas_in(State.TRAINING), step.step))
        self._fault_in_step = False
        self._recovering -= {r for r in step.replicas if self.states[r] is State.TRAINING}
        training = set(self.replicas_in(State.TRAINING))
        # Too few replicas still finish their step. And a report can trail a later fault.
        if len(training) >= self.min_replicas and training.issuperset(step.replicas):
            self.unsurvived = [f for f in self.unsurvived if f.came_after(step.step)]
