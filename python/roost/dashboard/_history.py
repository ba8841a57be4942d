"""All that a run's event log says, built one event at a time. No I/O."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from roost._common.options import InputError
from roost._run.run_folder import FORMAT
from roost.dashboard._costs import Costs, Incident
from roost.dashboard._lanes import Lanes
from roost.dashboard._processes import Processes
from roost.dashboard._rates import Rate
from roost.dashboard._series import Series

Event = Mapping[str, Any]

MAX_NAMES = 64
_MAX_REPLICAS = 1 << 16
_MAX_STEP = 1 << 53  # What a browser can count to.
_MAX_TIME = 1 << 33
_MAX_NOTES = 200
_MAX_NESTING = 32
_INGREDIENTS = ("tokens", "flops", "peak_flops")
_UNREMARKABLE = ("step", "metrics", "proc_started", "joining", "weights", "partly_repeated")
_SECONDS_WITHIN_A_SYNC = 0.05
_MAX_SECONDS_OF_QUICK_SYNCS = 0.5  # No gap tells these apart, so they are timed in groups.


class Undoing(NamedTuple):
    """Steps that a resume has taken back."""

    first: int
    last: int
    start: float
    end: float


class Listener:
    """Hears of each change to the series."""

    def on_value(self, name: str, step: int, time: float, value: float) -> None: ...
    def on_rewind(self, step: int, time: float) -> None: ...


class History:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.settings: Event = {}
        self.ending: Event | None = None
        """Of the last launch."""
        self.launches: list[float] = []
        self.latest = 0.0
        """The time of the last event."""
        self.step = 0
        self.series = {"loss": Series(), "participants": Series()}
        """Of the steps that no resume has undone."""
        self.step_times = array("d")
        """One for each loss."""
        self.turnout_times, self.turnouts = array("d"), array("d")
        """Each change in the number of replicas that a step has, undone or not."""
        self.undoings: list[Undoing] = []
        self.checkpoints: list[tuple[float, int]] = []
        self.checkpoint: int | None = None
        """The step of the newest that no resume has passed over."""
        self.lanes = Lanes()
        self.costs = Costs()
        self.processes = Processes()
        self.notes: deque[Event] = deque(maxlen=_MAX_NOTES)
        self.unreadable = 0
        self.has_too_many_names = False

        self._rates: dict[str, Rate] = defaultdict(Rate)
        self._peak_flops = 0.0
        self._silence_timeout = 0.0
        self._participants = 1
        self._is_periodic = False  # Under LocalSGD or DiLoCo.

    def last(self, name: str) -> float | None:
        series = self.series.get(name)
        return series.values[-1] if series is not None and series.values else None

    def add(self, event: Any) -> None:
        """Takes anything that a line may hold. An event that it does not know is only noted."""
        try:
            name, time = event["event"], _seconds(event["time"])
            if name == "step":
                self._on_step(event, time)
            elif name == "metrics":
                self._on_metrics(_whole(event["step"], _MAX_STEP), event["values"], time)
            else:
                self._on_other(name, event, time)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            self.unreadable += 1
        else:
            if time > self.latest:
                self.latest = time

    def _on_step(self, event: Event, time: float) -> None:
        step, loss, replicas = _whole(event["step"], _MAX_STEP), event["loss"], event["replicas"]
        loss, count, shares = _number(loss), len(replicas), len(event["shares"])
        self.lanes.on_step(replicas, time)
        if step <= self.step:
            self._undo_steps_after(step - 1)
        self._is_periodic = shares > 0 and "digest" not in event
        since = time - self.step_times[-1] if self.step_times else math.inf
        if (
            not self._is_periodic
            or since > _SECONDS_WITHIN_A_SYNC
            or self.costs.seconds_since_beat(time) > _MAX_SECONDS_OF_QUICK_SYNCS
        ):
            self.costs.on_beat(step, time, shares or count or 1, replicas, self.lanes)
        self.step, self._participants = step, count or 1
        self.step_times.append(time)
        self._put("loss", step, time, loss)
        self._put("participants", step, time, count)
        self._note_turnout(count, time)

    def _on_metrics(self, step: int, given: Event, time: float) -> None:
        values = {name: _number(value) for name, value in given.items()}
        if "first_eval_loss" in values:  # Of the weights before the first step.
            self._put("eval_loss", 0, time, values.pop("first_eval_loss"))
        # Between syncs, the leader knows only of its own work.
        whole = self._participants if self._is_periodic else 1
        if values.get("peak_flops", 0) > 0:
            self._peak_flops = values["peak_flops"]
        if "tokens" in values:
            rate = self._rates["tokens"].add(step, time, values["tokens"] * whole)
            if rate is not None:
                values.setdefault("tokens_per_second", rate)
        if "flops" in values and self._peak_flops:
            busy_seconds = values["flops"] * whole / (self._peak_flops * self._participants)
            if (rate := self._rates["flops"].add(step, time, busy_seconds)) is not None:
                values.setdefault("mfu", rate)
        for name, value in values.items():
            if name not in _INGREDIENTS and name != "loss" and name != "participants":
                self._put(name, step, time, value)

    def _on_other(self, name: str, event: Event, time: float) -> None:
        if not isinstance(name, str):
            raise TypeError
        _check_nesting(event, _MAX_NESTING)
        replica = event.get("replica")
        replica = None if replica is None else _whole(replica, _MAX_REPLICAS)
        match name, replica:
            case "run_started", _:
                self._on_launch(event, time)
            case "run_finished" | "run_stopped", _:
                self.ending = event
                self._on_end(time, is_finished=name == "run_finished")
            case "proc_started", _:
                self.processes.on_started(event, replica)
                if replica is not None and self.lanes.state_of(replica) in ("dead", None):
                    self.lanes.enter(replica, "starting", time)
            case "added" | "placed", int(replica):
                self.lanes.enter(replica, "starting", time)
            case "joining", int(replica):
                self.lanes.on_joining(replica, time)
            case "healed", int(replica):
                self.lanes.enter(replica, "training", time)
            case "left", int(replica):
                self.lanes.enter(replica, None, time)
                self.costs.on_gone(replica)
            case "fault", _:
                self._on_fault(Incident(time, self.step, replica, event))
            case "checkpoint", _:
                self.checkpoint = _whole(event["step"], _MAX_STEP)
                self.checkpoints.append((time, self.checkpoint))
            case "resumed", _:
                self._on_resumed(_whole(event["step"], _MAX_STEP), time)
        if name not in _UNREMARKABLE:
            self.notes.append(event)

    def _on_launch(self, event: Event, time: float) -> None:
        if _whole(event["format"], _MAX_STEP) != FORMAT:
            raise InputError("the event log is from another version of Roost; upgrade to read it")
        replicas = _whole(event["replicas"], _MAX_REPLICAS)
        self._silence_timeout = _seconds(event.get("silence_timeout", 0))
        if self.launches and self.ending is None:  # Its controller was killed.
            self._on_end(self.latest, is_finished=False)
        self.settings, self.ending, self.processes = event, None, Processes()
        self.launches.append(time)
        self._is_periodic = event.get("sync") in ("localsgd", "diloco")
        self._participants = replicas or 1
        self._note_turnout(0, time)
        for replica in range(replicas):
            self.lanes.enter(replica, "starting", time)

    def _on_end(self, time: float, is_finished: bool) -> None:
        self.lanes.on_end(time)
        self.costs.on_end(time, is_finished)
        self._note_turnout(0, time)
        self._rates.clear()

    def _on_fault(self, incident: Incident) -> None:
        self.costs.on_fault(incident)
        self.processes.on_fault(incident.fault, incident.replica)
        if incident.replica is not None:
            # Of a frozen one, the log hears only when the timeout has run out.
            is_silent = incident.fault.get("kind") == "silent"
            since = incident.time - (self._silence_timeout if is_silent else 0)
            self.lanes.enter(incident.replica, "dead", since)
            if all(self.lanes.state_of(each) != "training" for each in self.lanes.replicas()):
                self._note_turnout(0, incident.time)

    def _on_resumed(self, step: int, time: float) -> None:
        self._undo_steps_after(step)
        self.checkpoint = step
        for series in self.series.values():
            series.keep_until(step)
        self.lanes.on_resumed()
        self._rates.clear()
        if self.listener is not None:
            self.listener.on_rewind(step, time)

    def _undo_steps_after(self, step: int) -> None:
        self.series["loss"].keep_until(step)
        self.series["participants"].keep_until(step)
        kept, times = len(self.series["loss"].steps), self.step_times
        if kept < len(times):
            self.undoings.append(Undoing(step + 1, self.step, times[max(kept - 1, 0)], times[-1]))
            self.costs.on_undone(len(times) - kept)
            del times[kept:]
        self.step = step

    def _put(self, name: str, step: int, time: float, value: float) -> None:
        if (series := self.series.get(name)) is None:
            if len(self.series) >= MAX_NAMES:
                self.has_too_many_names = True
                return
            series = self.series[name] = Series()
        series.put(step, value)
        if self.listener is not None:
            self.listener.on_value(name, step, time, value)

    def _note_turnout(self, count: int, time: float) -> None:
        if not self.turnouts or self.turnouts[-1] != count:
            self.turnout_times.append(max([time, *self.turnout_times[-1:]]))
            self.turnouts.append(count)


def _check_nesting(value: Any, most: int) -> None:
    """The parser takes more levels than Python can print."""
    if isinstance(value, dict | list):
        if not most:
            raise ValueError
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, most - 1)


def _whole(value: Any, most: int) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError
    return value


def _seconds(value: Any) -> float:
    if not 0 <= value < _MAX_TIME:
        raise ValueError
    return float(value)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
