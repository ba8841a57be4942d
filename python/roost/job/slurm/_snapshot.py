"""Makes the instances of a SLURM job's slots from what squeue and the job's folder say."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass

from roost.actor._workers import Host
from roost.job._replacement import Instance, State
from roost.job.slurm._commands import Status
from roost.job.slurm._folder import JobFolder, Kind, Record, is_under_notice

_START_SECONDS = 60  # For a host on a node that the job holds.
# Of the records of one generation, the one that is furthest on describes it.
_PROGRESS: tuple[Kind, ...] = ("submitted", "start", "failed", "up", "gone")


@dataclass(frozen=True)
class Snapshot:
    folder: JobFolder
    size: int
    main: Status
    """The job that has all hosts at its start."""
    jobs: dict[int, Status]
    """That one, and the extra jobs for single hosts."""
    restarts: int
    """How often the main job had been requeued when the present hosts were started."""
    all_records: list[Record]

    @functools.cached_property
    def records(self) -> list[Record]:
        return [each for each in self.all_records if each.restarts == self.restarts]

    def find(self, *kinds: Kind, job: int | None = None) -> list[Record]:
        return [each for each in self.records if each.kind in kinds and job in (None, each.job)]

    @property
    def is_under_notice(self) -> bool:
        return is_under_notice(self.main.job, self.records)

    def can_start_on(self, job: int, node: str) -> bool:
        has_supervisor = self.jobs[job].state == "RUNNING" and not self.find("over", job=job)
        return has_supervisor and node in self.jobs[job].nodes

    @functools.cached_property
    def slots(self) -> list[list[Instance]]:
        """Each instance has as its id the record that describes it, if there is one yet."""
        generations: list[dict[int, Record]] = [{} for _ in range(self.size)]
        for record in sorted(self.find(*_PROGRESS), key=lambda each: _PROGRESS.index(each.kind)):
            generations[record.slot][record.generation] = record
        return [
            [self._instance(records[number]) for number in sorted(records, reverse=True)]
            or [Instance(slot, 0, None, State.STARTING)]
            for slot, records in enumerate(generations)
        ]

    def _instance(self, record: Record) -> Instance:
        job, node, host = self.jobs[record.job], record.node, None
        has_node = not job.has_ended and node in job.nodes
        state, reason = State.STARTING, ""
        if record.kind in ("up", "gone"):
            host = Host(address, node) if (address := self.folder.read(record)) else None
            if record.kind == "gone" or not has_node:
                state, reason = State.ENDED, _why_ended(job, node)
            elif host is not None:
                state = State.UP
            record = record.as_kind("up")
        elif record.kind == "submitted":
            node = "".join(job.nodes) if job.state in ("RUNNING", "FAILED") else ""
            if job.has_ended:
                error = self.folder.start_error(record.restarts, record.job)
                state, reason = State.FAILED, "; ".join(filter(None, [str(job), error]))
        elif record.kind == "failed" or not has_node or _is_overdue(record):
            state, reason = State.FAILED, f"none has started on {node}"
            if job.state != "RUNNING" or self.is_under_notice:
                node = ""  # It was not that node's fault.
        return Instance(record.slot, record.generation, record, state, node or None, host, reason)

    def reason(self) -> str:
        """Says why hosts may be missing."""
        reasons = [str(j) for j in self.jobs.values() if j.state != "RUNNING" and not j.has_ended]
        for instances in self.slots:
            reasons += [each.reason for each in instances if each.host is not None][:1]
        text = "; ".join(dict.fromkeys(filter(None, reasons)))
        return text or f"{self.main}, and its hosts are starting"


def _is_overdue(start: Record) -> bool:
    return time.time() > start.serial + _START_SECONDS


def _why_ended(job: Status, node: str) -> str:
    if job.has_ended or job.is_ending:
        return str(job)
    if node in job.nodes:
        return f"the host on {node} has ended"
    return f"SLURM has taken {node} out of job {job.job}"
