"""What a job's event log says of it, for a new controller and for `roost status`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from roost._run.events import Committed, Event
from roost._run.progress import Progress, State


class Recollection:
    """Of the last launch in the log."""

    def __init__(self, replicas: int, began: float) -> None:
        self.progress = Progress(replicas)
        self.began = began
        self.last_step_at: float | None = None
        self.checkpoint: int | None = None
        self.hosts: dict[int, str] = {}
        self.lighthouse_host: str | None = None
        self.ending: Mapping[str, Any] | None = None
        self._stamps: set[float] = {0.0}  # That one marks what is told only to be known again.
        self._resumed_at = -math.inf

    @classmethod
    def of(cls, events: Iterable[Mapping[str, Any]]) -> Recollection | None:
        past = None
        for event in events:
            try:
                if event["event"] == "run_started":
                    checkpoint = None if past is None else past.checkpoint
                    past = cls(min(event["replicas"], 1 << 16), float(event["time"]))
                    past.checkpoint = checkpoint
                elif past is not None:
                    past._recall(event)
            except (KeyError, TypeError, ValueError):
                continue
        return past

    def has_logged(self, event: Event, stamp: float | None) -> bool:
        """Steps go by their numbers, but those from before a resume belong to another history."""
        if stamp is None:
            return False
        return stamp < self._resumed_at if isinstance(event, Committed) else stamp in self._stamps

    def _recall(self, event: Mapping[str, Any]) -> None:
        progress, name, replica = self.progress, event["event"], event.get("replica")
        if name == "step":
            loss = math.nan if event["loss"] is None else float(event["loss"])
            step = Committed(
                0, int(event["step"]), loss, event["weight"], event["replicas"], (), False
            )
            self.last_step_at = float(event["time"])
            progress.recall_step(step, self.last_step_at)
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
            is_homeless = event.get("role") == "host"
            progress.recall_state(replica, State.WAITING if is_homeless else state)


_STATE_AFTER = {
    "proc_started": State.HEALING,
    "added": State.WAITING,
    "placed": State.HEALING,
    "healed": State.TRAINING,
    "fault": State.DOWN,
    "left": State.LEFT,
}
