"""Builds all that the dashboard knows of a run from its events, one at a time. It does no I/O."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from roost._common.errors import InputError
from roost._run.run_folder import FORMAT
from roost.dashboard._fault_costs import FaultCosts, Incident
from roost.dashboard._processes import Processes
from roost.dashboard._series import Rate, Series
from roost.dashboard._timeline import Timeline

Event = Mapping[str, Any]

MAX_NAMES = 64
_MAX_REPLICAS = 1 << 16
_MAX_STEP = 1 << 53  # JavaScript cannot count further.
_MAX_TIME = 1 << 33
_MAX_RECENT_EVENTS = 200
_MAX_NESTING = 32
_ROUTINE_EVENTS = ("proc_started", "joining", "weights", "partly_repeated")
# Under LocalSGD and DiLoCo a sync logs its steps all at once, and a gap shows where the next sync
# begins. Syncs that are too quick to leave a gap are timed in groups.
_MIN_SECONDS_BETWEEN_SYNCS = 0.05
_SECONDS_PER_GROUP_OF_SYNCS = 0.5


class UndoneSteps(NamedTuple):
    """The steps that a resume has taken back, and the time in which they were trained."""

    first: int
    last: int
    start: float
    end: float


class Listener(Protocol):
    """An export that follows each change to the series."""

    def on_values(self, step: int, time: float, values: Mapping[str, float]) -> None: ...
    def on_rewind(self, step: int, time: float) -> None: ...


class History:
    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.settings: Event = {}
        self.ending: Event | None = None
        """The event with which the last launch ended, if it has."""
        self.launch_times: list[float] = []
        self.last_event_time = 0.0
        self.step = 0
        self.series = {"loss": Series(), "participants": Series()}
        """The metrics of the steps that no resume has undone."""
        self.step_times = array("d")
        """There is one for each value of the loss."""
        self.participant_times, self.participant_counts = array("d"), array("d")
        """Each change in the number of replicas that take part, also in steps that were undone."""
        self.undone: list[UndoneSteps] = []
        self.checkpoints: list[tuple[float, int]] = []
        self.checkpoint: int | None = None
        """The step of the newest checkpoint that no resume has gone back behind."""
        self.timeline = Timeline()
        self.costs = FaultCosts(self.timeline)
        self.processes = Processes()
        self.recent_events: deque[Event] = deque(maxlen=_MAX_RECENT_EVENTS)
        self.unreadable = 0
        self.has_too_many_names = False

        self._rates: dict[str, Rate] = defaultdict(Rate)
        self._peak_flops = 0.0
        self._silence_timeout = 0.0
        self._participants = 1
        self._syncs_periodically = False  # That is so under LocalSGD and DiLoCo.

    @property
    def last_step_time(self) -> float | None:
        return self.step_times[-1] if self.step_times else None

    def last(self, name: str) -> float | None:
        series = self.series.get(name)
        return series.values[-1] if series is not None and series.values else None

    def add(self, event: Any) -> None:
        """Takes whatever a line holds. What is malformed is counted, and what is unknown listed."""
        try:
            name, time = event["event"], _seconds(event["time"])
            if name == "step":
                self._on_step(event, time)
            elif name == "metrics":
                self._on_metrics(_integer(event["step"]), event["values"], time)
            else:
                self._on_other(name, event, time)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            self.unreadable += 1
        else:
            if time > self.last_event_time:
                self.last_event_time = time

    def _on_step(self, event: Event, time: float) -> None:
        step, loss, replicas = _integer(event["step"]), event["loss"], event["replicas"]
        loss = math.nan if loss is None else float(loss)
        count, shares = len(replicas), len(event["shares"])
        self.timeline.on_step(replicas, time)
        if step <= self.step:
            self._undo_steps_after(step - 1)
        self._syncs_periodically = shares > 0 and "digest" not in event
        if not self._syncs_periodically or self._begins_sync(time):
            self.costs.on_round(step, time, shares or count or 1, replicas)
        self.step, self._participants = step, count or 1
        self.step_times.append(time)
        self._record(step, time, {"loss": loss, "participants": count})
        self._record_participants(count, time)

    def _begins_sync(self, time: float) -> bool:
        return (
            not self.step_times
            or time - self.step_times[-1] > _MIN_SECONDS_BETWEEN_SYNCS
            or self.costs.seconds_since_round(time) > _SECONDS_PER_GROUP_OF_SYNCS
        )

    def _on_metrics(self, step: int, logged: Event, time: float) -> None:
        values = {name: math.nan if x is None else float(x) for name, x in logged.items()}
        values.pop("loss", None)  # The step's own event has these two.
        values.pop("participants", None)
        if "first_eval_loss" in values:
            self._record(0, time, {"eval_loss": values.pop("first_eval_loss")})
        # Between syncs, the leader knows only of its own work.
        scale = self._participants if self._syncs_periodically else 1
        if (peak := values.pop("peak_flops", 0)) > 0:
            self._peak_flops = peak
        if (tokens := values.pop("tokens", None)) is not None:
            rate = self._rates["tokens"].add(step, time, tokens * scale)
            if rate is not None:
                values.setdefault("tokens_per_second", rate)
        if (flops := values.pop("flops", None)) is not None and self._peak_flops:
            busy_seconds = flops * scale / (self._peak_flops * self._participants)
            if (rate := self._rates["flops"].add(step, time, busy_seconds)) is not None:
                values.setdefault("mfu", rate)
        self._record(step, time, values)

    def _on_other(self, name: str, event: Event, time: float) -> None:
        if not isinstance(name, str):
            raise TypeError
        _check_nesting(event, _MAX_NESTING)
        replica = event.get("replica")
        replica = None if replica is None else _integer(replica, _MAX_REPLICAS)
        match name, replica:
            case "run_started", _:
                self._on_launch(event, time)
            case "run_finished" | "run_stopped", _:
                self.ending = event
                self._on_end(time, is_finished=name == "run_finished")
            case "proc_started", _:
                self.processes.on_started(event, replica)
                if replica is not None and self.timeline.state_of(replica) in ("dead", None):
                    self.timeline.enter(replica, "starting", time)
            case "added" | "placed", int(replica):
                self.timeline.enter(replica, "starting", time)
            case "joining", int(replica):
                self.timeline.on_joining(replica, time)
            case "healed", int(replica):
                self.timeline.enter(replica, "training", time)
            case "left", int(replica):
                self.timeline.enter(replica, None, time)
                self.costs.on_gone(replica)
            case "fault", _:
                self._on_fault(Incident(time, self.step, replica, event))
            case "checkpoint", _:
                self.checkpoint = _integer(event["step"])
                self.checkpoints.append((time, self.checkpoint))
            case "resumed", _:
                self._on_resumed(_integer(event["step"]), time)
        if name not in _ROUTINE_EVENTS:
            self.recent_events.append(event)

    def _on_launch(self, event: Event, time: float) -> None:
        if _integer(event["format"]) != FORMAT:
            raise InputError("the event log is from another version of Roost; upgrade to read it")
        replicas = _integer(event["replicas"], _MAX_REPLICAS)
        self._silence_timeout = _seconds(event.get("silence_timeout", 0))
        if self.launch_times and self.ending is None:  # The last launch's controller was killed.
            self._on_end(self.last_event_time, is_finished=False)
        self.settings, self.ending, self.processes = event, None, Processes()
        self.launch_times.append(time)
        self._syncs_periodically = event.get("sync") in ("localsgd", "diloco")
        self._participants = replicas or 1
        self._record_participants(0, time)
        for replica in range(replicas):
            self.timeline.enter(replica, "starting", time)

    def _on_end(self, time: float, is_finished: bool) -> None:
        self.timeline.on_end(time)
        self.costs.on_end(time, is_finished)
        self._record_participants(0, time)
        self._rates.clear()

    def _on_fault(self, incident: Incident) -> None:
        self.costs.on_fault(incident)
        self.processes.on_fault(incident.fault, incident.replica)
        if incident.replica is not None:
            # A frozen replica is reported only once the timeout has run out.
            is_silent = incident.fault.get("kind") == "silent"
            since = incident.time - (self._silence_timeout if is_silent else 0)
            self.timeline.enter(incident.replica, "dead", since)
            if "training" not in map(self.timeline.state_of, self.timeline.replicas()):
                self._record_participants(0, incident.time)

    def _on_resumed(self, step: int, time: float) -> None:
        self._undo_steps_after(step)
        self.checkpoint = step
        for series in self.series.values():
            series.keep_until(step)
        self.timeline.on_resumed()
        self._rates.clear()
        if self.listener is not None:
            self.listener.on_rewind(step, time)

    def _undo_steps_after(self, step: int) -> None:
        self.series["loss"].keep_until(step)
        self.series["participants"].keep_until(step)
        kept, times = len(self.series["loss"].steps), self.step_times
        if kept < len(times):
            self.undone.append(UndoneSteps(step + 1, self.step, times[max(kept - 1, 0)], times[-1]))
            self.costs.on_undone(len(times) - kept)
            del times[kept:]
        self.step = step

    def _record(self, step: int, time: float, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name in self.series:
                self.series[name].put(step, value)
            elif len(self.series) < MAX_NAMES:
                self.series.setdefault(name, Series()).put(step, value)
            else:
                self.has_too_many_names = True
        if self.listener is not None:
            kept = {name: value for name, value in values.items() if name in self.series}
            self.listener.on_values(step, time, kept)

    def _record_participants(self, count: int, time: float) -> None:
        if not self.participant_counts or self.participant_counts[-1] != count:
            self.participant_times.append(max([time, *self.participant_times[-1:]]))
            self.participant_counts.append(count)


def _check_nesting(value: Any, levels: int) -> None:
    """The parser accepts values that nest too deeply to be written into the page."""
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, levels - 1)


def _integer(value: Any, most: int = _MAX_STEP) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError
    return value


def _seconds(value: Any) -> float:
    if not 0 <= value < _MAX_TIME:
        raise ValueError
    return float(value)
