"""What SLURM and a job's folder say of the job at one moment."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from roost.actor._workers import Host
from roost.job._slurm_commands import Slurm, Status
from roost.job._slurm_folder import JobFolder, Kind, Note, is_under_notice

_LONGEST_PAUSE_SECONDS = 15


@dataclass(frozen=True)
class Survey:
    first: Status
    jobs: dict[int, Status]
    """The first job and the further ones."""
    generation: int
    notes: list[Note]
    """Of that generation."""
    outdated: list[int]
    """Further jobs of earlier generations that have yet to be cancelled."""
    shunned: set[str]
    hosts: dict[int, Host]
    """Those that are up, by slot."""

    def find(self, *kinds: Kind, job: int | None = None) -> list[Note]:
        return [note for note in self.notes if note.kind in kinds and job in (None, note.job)]

    def status(self, job: int) -> Status:
        return self.jobs.get(job, Status(job))

    @property
    def is_under_notice(self) -> bool:
        return is_under_notice(self.first.job, self.notes)

    def reason(self) -> str:
        """Why hosts may be missing."""
        reasons = [str(j) for j in self.jobs.values() if j.state != "RUNNING" and not j.has_ended]
        latest = sorted(self.find("up", "gone"), key=lambda note: (note.job, note.serial))
        for slot, note in {note.slot: note for note in latest}.items():
            job = self.status(note.job)
            if slot in self.hosts or job.is_ending:
                continue
            if job.has_ended:
                reasons.append(str(job))
            elif note.node in job.nodes:
                reasons.append(f"the host on {note.node} has ended")
            else:
                reasons.append(f"SLURM has taken {note.node} out of job {note.job}")
        return "; ".join(dict.fromkeys(reasons)) or f"{self.first}, and its hosts are starting"


class Surveyor:
    """Asks SLURM less and less often while nothing changes, since it serves the whole cluster."""

    def __init__(self, slurm: Slurm, job: int, folder: JobFolder, is_borrowed: bool) -> None:
        self._slurm, self._job, self._folder, self._is_borrowed = slurm, job, folder, is_borrowed
        self._last: Survey | None = None
        self._signs: tuple[list[Note], list[str]] = [], []
        self._asked_at = self._changed_at = -math.inf

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_last": None, "_signs": ([], [])}  # The clock is this machine's.

    def forget(self) -> None:
        self._last = None

    def survey(self) -> Survey:
        notes, now = self._folder.notes(), time.monotonic()
        pause = min((now - self._changed_at) / 8, _LONGEST_PAUSE_SECONDS)
        if self._last is not None and notes == self._signs[0] and now < self._asked_at + pause:
            return self._last
        jobs = self._slurm.statuses([self._job, *(n.job for n in notes if n.kind == "further")])
        signs = notes, [f"{job} {job.nodes}" for job in jobs.values()]
        if signs != self._signs:
            self._signs, self._changed_at = signs, now
        self._last, self._asked_at = self._make_sense_of(notes, jobs), now
        return self._last

    def _make_sense_of(self, notes: list[Note], jobs: dict[int, Status]) -> Survey:
        first = jobs[self._job]
        generation = first.restarts
        # Hosts have a while to checkpoint after a requeue, and nobody starts a borrowed job's anew.
        if first.is_ending or first.has_ended or self._is_borrowed:
            generation = max((note.generation for note in notes), default=generation)
        current = [note for note in notes if note.generation == generation]
        hosts = {}
        for note in sorted(current, key=lambda note: (note.job, note.serial)):
            job = jobs.get(note.job, Status(note.job))
            is_up = note.kind == "up" and not job.has_ended and note.node in job.nodes
            if is_up and (address := self._folder.read(note)):
                hosts[note.slot] = Host(address, note.node)
        earlier = (
            jobs[n.job] for n in notes if n.kind == "further" and n.generation < first.restarts
        )
        outdated = [job.job for job in earlier if not job.has_ended and not job.is_ending]
        shunned = {note.node for note in notes if note.kind == "avoid"}
        return Survey(first, jobs, generation, current, outdated, shunned, hosts)
