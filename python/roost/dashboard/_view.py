"""Makes the JSON from which the page draws a run. Its size does not grow with the run's length."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from roost._common.printable import printable
from roost.dashboard._downsampling import Window, downsample_curve, downsample_spans
from roost.dashboard._fault_costs import Incident
from roost.dashboard._history import MAX_NAMES, Event, History
from roost.dashboard._processes import Process
from roost.dashboard._run import LIVE_STATUSES, Run

_MAX_FAULTS = 300
_MAX_SPANS = 3000
_MAX_TEXT = 10_000
_MAX_SUMMARY = 300
_MAX_RANKS = 16

Json = dict[str, Any]


class Zoom(NamedTuple):
    """The ranges of steps and of time that the page shows, and its buckets for each curve."""

    buckets: int
    steps: Window = Window()
    time: Window = Window()


def view_of(run: Run, zoom: Zoom, is_read: bool = True) -> Json:
    status = run.status() if is_read else "reading"
    history, now = run.history, run.now(status)
    total, ending = history.settings.get("steps"), history.ending or {}
    return {
        "name": run.name,
        "status": status,
        "read": run.reader.offset / max(run.reader.size, 1),
        "cause": _text(ending.get("cause", "")),
        "warnings": _warnings(history),
        "began": history.launch_times[0] if history.launch_times else now,
        "now": now,
        "step": history.step,
        "total": total if type(total) is int else None,
        "last_step_time": history.last_step_time,
        "checkpoint": history.checkpoint,
        "goodput": history.costs.goodput(now),
        "lost": history.costs.seconds_lost(now),
        "fault_count": len(history.costs.incidents),
        "faults": _faults(history, now, zoom.time),
        "curves": [
            {"name": _text(name), "last": _finite(history.last(name))}
            | downsample_curve(series.steps, series.values, zoom.steps, zoom.buckets)
            for name, series in history.series.items()
            if name != "participants"
        ],
        "participants": downsample_curve(
            history.participant_times, history.participant_counts, zoom.time, zoom.buckets
        ),
        "timeline": _timeline(history, now, zoom.time),
        "tree": _tree(history, status),
        "events": [_event(event) for event in reversed(history.recent_events)],
        "settings": _fields(history.settings),
    }


def _warnings(history: History) -> list[str]:
    warnings = []
    if history.unreadable:
        warnings.append(f"Lines of events.jsonl that could not be read: {history.unreadable:,}.")
    if history.has_too_many_names:
        warnings.append(f"Only the first {MAX_NAMES} names are shown, Roost's own among them.")
    if len(history.costs.incidents) > _MAX_FAULTS:
        warnings.append(f"Only {_MAX_FAULTS} faults are shown: the newest and the costliest.")
    return warnings


def _faults(history: History, now: float, window: Window) -> list[Json]:
    incidents, costs = history.costs.incidents, history.costs.per_incident(now)
    indices = [i for i, each in enumerate(incidents) if window.low <= each.time <= window.high]
    newest, older = indices[-_MAX_FAULTS // 2 :], indices[: -_MAX_FAULTS // 2]
    costliest = sorted(older, key=costs.__getitem__)[-_MAX_FAULTS // 2 :]
    return [
        _fault(incidents[index])
        | {"id": index, "cost": costs[index], "open": history.costs.is_open(incidents[index])}
        for index in sorted([*newest, *costliest], reverse=True)
    ]


def _fault(incident: Incident) -> Json:
    fault, cause = incident.fault, _text(incident.fault.get("cause", "")).strip()
    return {
        "time": incident.time,
        "step": incident.step,
        "replica": incident.replica,
        "victim": _text(incident.victim),
        "kind": _text(fault.get("kind", "")),
        "summary": _last_line(cause),
        "place": _text(
            ", ".join(
                f"{key} {fault[key]}" for key in ("host", "rank", "step", "share") if key in fault
            )
        ),
        "detail": "\n\n".join(filter(None, [cause, _text(fault.get("stack", ""))])),
        "recovered": incident.recovered,
    }


def _timeline(history: History, now: float, window: Window) -> list[Json]:
    timeline, replicas = history.timeline, history.timeline.replicas()
    most = max(_MAX_SPANS // max(len(replicas), 1), 8)
    return [
        {"replica": replica, "spans": downsample_spans(timeline.spans(replica, now), window, most)}
        for replica in replicas
    ]


def _tree(history: History, status: str) -> Json:
    def node(label: str, state: str | None, detail: str = "", *children: Json) -> Json:
        state = state if status in LIVE_STATUSES else None
        return {"label": label, "state": state, "detail": _text(detail), "children": children}

    def leaf(label: str, process: Process, is_expected: bool = True) -> Json:
        restarts = f", restarts: {process.restarts}" if process.restarts else ""
        state = "dead" if not process.is_alive else "up" if is_expected else None
        return node(label, state, f"{process.host}, pid {process.pid}{restarts}")

    processes = history.processes
    children = [leaf("host agent", agent) for agent in processes.hosts.values()]
    if processes.lighthouse is not None:
        children.append(leaf("lighthouse", processes.lighthouse))
    for replica in history.timeline.replicas():
        state = history.timeline.state_of(replica)
        ranks = sorted(processes.trainers.get(replica, {}).items())
        shown = [leaf(f"rank {rank}", each, state is not None) for rank, each in ranks[:_MAX_RANKS]]
        more = f"{len(ranks)} ranks, of which the first are listed" * (len(ranks) > _MAX_RANKS)
        children.append(node(f"replica {replica}", state or "left", more, *shown))
    return node("controller", "up" if status == "running" else "absent", "", *children)


def _event(event: Event) -> Json:
    fields = [] if event["event"] == "run_started" else _fields(event)
    words = (f"{key} {_last_line(value)}" for key, value in fields)
    return {"time": float(event["time"]), "event": _text(event["event"]), "text": ", ".join(words)}


def _fields(event: Event) -> list[tuple[str, str]]:
    return [
        (_text(key), _text(value))
        for key, value in event.items()
        if key not in ("time", "event") and value not in (None, [])
    ]


def _text(value: Any) -> str:
    """Escapes control characters as on the terminal, and cuts the middle out of a long text."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]}\n[... see events.jsonl ...]\n{text[-_MAX_TEXT // 2 :]}"
    return printable(text)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:_MAX_SUMMARY]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
