"""What a job's event log says of it, for a new controller and for `roost status`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from roost._run.events import Committed, Event
from roost._run.progress import Progress, State

ALREADY_LOGGED = 0.0
"""The stamp of an event that is repeated only so that a new controller knows of it."""


class History:
    """Of the last launch in the log."""

    def __init__(self, replicas: int, began: float) -> None:
        self.progress = Progress(replicas)
        self.began = began
        self.started: Mapping[str, Any] = {}
        self.last_step_at: float | None = None
        self.checkpoint: int | None = None
        self.hosts: dict[int, str] = {}
        self.lighthouse_host: str | None = None
        self.ending: Mapping[str, Any] | None = None
        self._stamps: set[float] = {ALREADY_LOGGED}
        self._resumed_at = -math.inf

    @classmethod
    def of(cls, events: Iterable[Mapping[str, Any]]) -> History | None:
        history = None
        for event in events:
            try:
                if event["event"] == "run_started":
                    checkpoint = None if history is None else history.checkpoint
                    history = cls(min(event["replicas"], 1 << 16), float(event["time"]))
                    history.checkpoint, history.started = checkpoint, event
                elif history is not None:
                    history._read(event)
            except (KeyError, TypeError, ValueError):
                continue
        return history

    def has_logged(self, event: Event, stamp: float | None) -> bool:
        """Steps go by their numbers, but those from before a resume belong to another history."""
        if stamp is None:
            return False
        return stamp < self._resumed_at if isinstance(event, Committed) else stamp in self._stamps

    def _read(self, event: Mapping[str, Any]) -> None:
        progress, name, replica = self.progress, event["event"], event.get("replica")
        if name == "step":
            loss = math.nan if event["loss"] is None else float(event["loss"])
            step = Committed(
                0, int(event["step"]), loss, event["weight"], event["replicas"], (), False
            )
            self.last_step_at = float(event["time"])
            progress.restore_step(step, self.last_step_at)
            return
        self._stamps.add(event["time"])
        if name == "fault":
            progress.faults += 1
        elif name == "checkpoint":
            self.checkpoint = int(event["step"])
        elif name == "resumed":
            self._resumed_at, progress.step = event["time"], int(event["step"])
        elif name == "proc_started" and event["role"] == "lighthouse":
            self.lighthouse_host = event["host"]
        elif name == "proc_started" and event.get("rank") == 0:
            self.hosts[event["replica"]] = event["host"]
        elif name in ("run_finished", "run_stopped"):
            self.ending = event
        state = _STATE_AFTER.get(name)
        if type(replica) is int and state is not None:
            needs_host = event.get("role") == "host"
            progress.set_state(replica, State.WAITING if needs_host else state)


_STATE_AFTER = {
    "proc_started": State.HEALING,
    "added": State.WAITING,
    "placed": State.HEALING,
    "healed": State.TRAINING,
    "fault": State.DOWN,
    "left": State.LEFT,
}
