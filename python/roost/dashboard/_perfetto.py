"""Writes a run's steps and recoveries as a Perfetto trace."""

from __future__ import annotations

import bisect
import itertools
import math
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackDescriptor, TrackEvent
from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder

from roost._common.printable import printable
from roost.dashboard._history import History
from roost.dashboard._run import Run


class _Trace:
    """One group of tracks, which are shown in the order that they are made in."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._builder = StreamingTraceProtoBuilder(file)
        self._ids = itertools.count(1)
        self._group = self._describe(name=name, child_ordering=TrackDescriptor.EXPLICIT)

    def track(self, name: str, is_counter: bool = False) -> int:
        counter: dict[str, Any] = {"counter": {}} if is_counter else {}
        rank = next(self._ids)
        return self._describe(
            name=name, parent_uuid=self._group, sibling_order_rank=rank, **counter
        )

    def slice(self, track: int, name: str, start: float, end: float, **details: object) -> None:
        self._add(track, start, TrackEvent.TYPE_SLICE_BEGIN, name, details)
        self._add(track, max(end, start), TrackEvent.TYPE_SLICE_END, "", {})

    def instant(self, track: int, name: str, time: float, **details: object) -> None:
        self._add(track, time, TrackEvent.TYPE_INSTANT, name, details)

    def count(self, track: int, time: float, value: float) -> None:
        self._add(track, time, TrackEvent.TYPE_COUNTER, "", {}, value)

    def _describe(self, **fields: Any) -> int:
        packet = self._builder.create_packet()
        packet.track_descriptor.CopyFrom(TrackDescriptor(uuid=next(self._ids), **fields))
        self._builder.write_packet(packet)
        return int(packet.track_descriptor.uuid)

    def _add(
        self,
        track: int,
        time: float,
        kind: Any,
        name: str,
        details: dict[str, object],
        count: float | None = None,
    ) -> None:
        packet = self._builder.create_packet()
        packet.timestamp, packet.trusted_packet_sequence_id = round(time * 1e9), 1
        event = packet.track_event
        event.type, event.track_uuid = kind, track
        if name:
            event.name = printable(name)
        if count is not None:
            event.double_counter_value = count
        for key, value in details.items():
            if isinstance(value, float):
                event.debug_annotations.add(name=key, double_value=value)
            elif isinstance(value, int) and abs(value) < 1 << 63:
                event.debug_annotations.add(name=key, int_value=value)
            elif value is not None:
                event.debug_annotations.add(name=key, string_value=printable(str(value)))
        self._builder.write_packet(packet)


def write_trace(run: Run, file: BinaryIO) -> None:
    run.catch_up()
    history, trace = run.history, _Trace(file, run.name)
    _add_steps(history, trace)
    _add_faults(history, trace)
    for replica in history.lanes.replicas():
        lane = trace.track(f"replica {replica}")
        for start, end, state in history.lanes.spans(replica, history.latest):
            trace.slice(lane, state, start, end)
    checkpoints = trace.track("checkpoints")
    for time, step in history.checkpoints:
        trace.instant(checkpoints, "checkpoint", time, step=step)
    participants = trace.track("participants", is_counter=True)
    for time, count in zip(history.turnout_times, history.turnouts, strict=True):
        trace.count(participants, time, count)


def _add_steps(history: History, trace: _Trace) -> None:
    steps, undone, losses = trace.track("steps"), trace.track("undone"), trace.track("loss", True)
    free = 0.0  # Two resumes may go back to one checkpoint, and slices must not overlap.
    for first, last, start, end in history.undoings:
        trace.slice(undone, f"steps {first} to {last}", max(start, free), end)
        free = max(free, end)
    # A step begins at the end of the one before, or of whatever came between them.
    breaks = sorted([0, *history.launches, *(undoing.end for undoing in history.undoings)])
    series, previous = history.series["loss"], 0.0
    for step, loss, time in zip(series.steps, series.values, history.step_times, strict=True):
        start = max(previous, breaks[bisect.bisect_right(breaks, time) - 1])
        previous = max(time, start)
        trace.slice(steps, "step", start, previous, step=step)
        if math.isfinite(loss):
            trace.count(losses, previous, loss)


def _add_faults(history: History, trace: _Trace) -> None:
    faults = trace.track("faults")
    recoveries: dict[str, tuple[int, float]] = {}  # Each victim's track, and its last slice's end.
    costs = history.costs.each(history.latest)
    for incident, cost in zip(history.costs.incidents, costs, strict=True):
        fault, victim = incident.fault, printable(incident.victim)
        details = {key: fault.get(key) for key in ("cause", "host", "rank", "stack")}
        name = f"{fault.get('kind')}: {victim}"
        trace.instant(faults, name, incident.time, seconds_lost=float(cost), **details)
        if incident.recovered is not None:
            track, free = recoveries.get(victim) or (trace.track(f"recoveries of {victim}"), 0)
            trace.slice(track, "recovery", max(incident.time, free), incident.recovered)
            recoveries[victim] = (track, incident.recovered)
