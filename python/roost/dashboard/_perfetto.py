"""Writes a run's steps and recoveries as a Perfetto trace."""

from __future__ import annotations

import bisect
import itertools
import math
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)
from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder

from roost._common.printable import printable
from roost.dashboard._history import History
from roost.dashboard._run import Run


class _Trace:
    """One group of tracks, which are shown in the order in which they are made."""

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
        self._add(track, start, details, type=TrackEvent.TYPE_SLICE_BEGIN, name=printable(name))
        self._add(track, max(end, start), {}, type=TrackEvent.TYPE_SLICE_END)

    def instant(self, track: int, name: str, time: float, **details: object) -> None:
        self._add(track, time, details, type=TrackEvent.TYPE_INSTANT, name=printable(name))

    def count(self, track: int, time: float, value: float) -> None:
        self._add(track, time, {}, type=TrackEvent.TYPE_COUNTER, double_counter_value=value)

    def _describe(self, **fields: Any) -> int:
        uuid = next(self._ids)
        self._builder.write_packet(TracePacket(track_descriptor={"uuid": uuid, **fields}))
        return uuid

    def _add(self, track: int, time: float, details: dict[str, object], **fields: Any) -> None:
        packet = TracePacket(timestamp=round(time * 1e9), trusted_packet_sequence_id=1)
        event = packet.track_event
        event.track_uuid = track
        for name, field in fields.items():
            setattr(event, name, field)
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
    for replica in history.timeline.replicas():
        track = trace.track(f"replica {replica}")
        for start, end, state in history.timeline.spans(replica, history.last_event_time):
            trace.slice(track, state, start, end)
    checkpoints = trace.track("checkpoints")
    for time, step in history.checkpoints:
        trace.instant(checkpoints, "checkpoint", time, step=step)
    participants = trace.track("participants", is_counter=True)
    for time, count in zip(history.participant_times, history.participant_counts, strict=True):
        trace.count(participants, time, count)


def _add_steps(history: History, trace: _Trace) -> None:
    steps, undone, losses = trace.track("steps"), trace.track("undone"), trace.track("loss", True)
    earliest = 0.0  # Slices must not overlap, though two resumes may undo the same steps.
    for first, last, start, end in history.undone:
        trace.slice(undone, f"steps {first} to {last}", max(start, earliest), end)
        earliest = max(earliest, end)
    # A step begins at the end of the one before, or of whatever came between them.
    breaks = sorted([0, *history.launch_times, *(each.end for each in history.undone)])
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
    costs = history.costs.per_incident(history.last_event_time)
    for incident, cost in zip(history.costs.incidents, costs, strict=True):
        fault, victim = incident.fault, printable(incident.victim)
        details = {key: fault.get(key) for key in ("cause", "host", "rank", "stack")}
        name = f"{fault.get('kind')}: {victim}"
        trace.instant(faults, name, incident.time, seconds_lost=float(cost), **details)
        if incident.recovered is not None:
            track, earliest = recoveries.get(victim) or (trace.track(f"recoveries of {victim}"), 0)
            trace.slice(track, "recovery", max(incident.time, earliest), incident.recovered)
            recoveries[victim] = (track, incident.recovered)
