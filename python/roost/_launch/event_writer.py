"""Writes a job's events to its log and to the display."""

from __future__ import annotations

import contextlib
import functools
import math

from roost._core import Cause, Drain, ReplicaOutcome
from roost._launch.display import Display
from roost._launch.endings import fields_of
from roost._run.event_log import EventLog
from roost._run.events import (
    Called,
    Checkpointed,
    CheckpointTrouble,
    Committed,
    Event,
    Fault,
    GpuSetAside,
    HostDraining,
    Joined,
    Joining,
    Measured,
    Paused,
    Placed,
    Resumed,
    Retired,
    Stalled,
    Started,
    SumPath,
    Weighed,
    remark_on,
)
from roost._run.run_folder import RunFolder


class EventWriter:
    def __init__(self, folder: RunFolder, log: EventLog, display: Display) -> None:
        self._folder, self._log, self._display = folder, log, display
        self._last_weighed: Weighed | None = None
        self._has_warned_of_log = False
        self._warned_of: str | None = None

    def record(self, event: Event, time: float | None = None) -> None:
        write = self._write = functools.partial(self._log.write, time=time)
        note = self._display.note
        remark = remark_on(event)
        if isinstance(event, SumPath):  # Every rank says the same.
            earlier, self._warned_of = self._warned_of, remark
            remark = None if remark == earlier else remark
        if remark is not None:
            note(remark, "yellow")
        match event:
            case Started(role, host, pid, replica, rank):
                place = {} if replica is None else {"replica": replica, "rank": rank}
                write("proc_started", role=role, host=host, pid=pid, **place)
            case Joining(replica):
                write("joining", replica=replica)
            case Joined():
                self._record_healing(event)
            case Committed():
                self._record_step(event)
            case Measured(step, values):
                finite = {name: v if math.isfinite(v) else None for name, v in values.items()}
                write("metrics", step=step, values=finite)
            case Fault():
                self._record_fault(event)
            case Weighed(step, digest) if event != self._last_weighed:
                self._last_weighed = event
                write("weights", step=step, digest=as_hex(digest))
            case Called(step, call, results):
                write("once", step=step, call=call, results=results)
            case Checkpointed(step):
                write("checkpoint", step=step, **self._where_checkpoints_are())
            case CheckpointTrouble(step, kind, cause):
                write(f"checkpoint_{kind}", step=step, cause=cause)
            case Resumed(step):
                write("resumed", step=step)
            case Paused(replica, seconds):
                write("paused", replica=replica, seconds=seconds)
            case Stalled(replicas, seconds, stacks):
                write("stalled", replicas=replicas, seconds=seconds, stack=stacks)
            case SumPath(replica, rank, why):
                path = {"path": "host", "cause": why} if why else {"path": "nccl"}
                write("sum_path", replica=replica, rank=rank, **path)
            case Placed(replica, hosts):
                write("placed", replica=replica, hosts=hosts)
                note(f"replica {replica} starts on {', '.join(hosts)}", "yellow")
            case HostDraining(host, drain):
                write(f"host_{drain.name.lower()}", host=host)
                why = "is about to be taken away" if drain is Drain.NOTICE else "keeps failing"
                note(f"the host {host} {why}, and the job leaves it", "yellow")
            case GpuSetAside(host, gpu, replica):
                write("gpu_set_aside", host=host, gpu=gpu, replica=replica)
                note(f"the GPU {gpu} of {host} keeps failing, so replica {replica} moves", "yellow")
            case Retired(replica, ReplicaOutcome.LEFT | ReplicaOutcome.DISPLACED):
                write("left", replica=replica)
                note(f"replica {replica} has left", "yellow")
            case Retired(replica, ReplicaOutcome.ABANDONED):
                note(f"replica {replica} keeps failing, and is given up", "red")
        if self._log.failure is not None and not self._has_warned_of_log:
            self._has_warned_of_log = True
            note(f"warning: events.jsonl is losing lines: {self._log.failure.strerror}", "red")

    def record_addition(self, replica: int) -> None:
        self._log.write("added", replica=replica)
        self._display.note(f"replica {replica} is added, and needs a host with room", "yellow")

    def warn_if_a_loss_doubles_the_step(self, shares: int, replicas: int) -> None:
        # With two replicas, no number of shares helps.
        if replicas > 2 and math.ceil(shares / (replicas - 1)) >= 2 * math.ceil(shares / replicas):
            self._display.note(
                f"warning: with {shares} shares on {replicas} replicas, a step takes twice as long "
                "while one is down; more shares would soften that",
                "yellow",
            )

    def _where_checkpoints_are(self) -> dict[str, bool]:
        """So that a resume can tell whether they have been removed."""
        with contextlib.suppress(OSError):
            return {"in_run_folder": self._folder.newest_checkpoint() is not None}
        return {}

    def _record_healing(self, joined: Joined) -> None:
        replica, step, size, donors = joined.replica, joined.step, joined.bytes, joined.donors
        self._write(
            "healed",
            replica=replica,
            step=step,
            bytes=size,
            donors=donors,
            replayed=joined.replayed,
        )
        self._display.note(
            f"healed: replica {replica} is back at step {step} ({size / 1e6:.1f} MB from "
            f"replica{'s' * (len(donors) > 1)} {', '.join(map(str, donors))}; "
            f"steps replayed: {joined.replayed})",
            "green",
        )

    def _record_step(self, step: Committed) -> None:
        if step.requeued:
            self._write("partly_repeated", step=step.step, shares=list(step.requeued))
        self._write(
            "step",
            step=step.step,
            loss=step.loss,
            replicas=step.replicas,
            shares=list(step.shares),
            weight=step.weight,
            skipped=step.skipped,
            **({} if step.digest is None else {"digest": as_hex(step.digest)}),
        )
        if step.skipped:
            self._display.note(
                f"step {step.step} was skipped: its gradient is not finite", "yellow"
            )

    def _record_fault(self, fault: Fault) -> None:
        note = self._display.note
        self._write("fault", **fields_of(fault))
        last_line = fault.cause.rstrip("\n").rpartition("\n")[2]  # A lone CR ends no line here.
        note(f"fault: {fault.victim}: {last_line}", "red")
        if fault.kind is Cause.EXCEPTION and fault.origin is not None:
            note(f"       {fault.origin}; the traceback is in events.jsonl", "red")
        if fault.stack:
            note(fault.stack, "red")


def as_hex(digest: int) -> str:
    return f"{digest:016x}"
