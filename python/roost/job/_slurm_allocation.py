"""A SLURM job that has been launched, as its controller sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import time
from pathlib import Path

from roost.actor._workers import Host
from roost.job._hosts import JobError, Roll
from roost.job._slurm_commands import Slurm, own_allocation, warn
from roost.job._slurm_folder import JobFolder, Note
from roost.job._slurm_replacing import Replacing, Submit
from roost.job._slurm_survey import Survey, Surveyor

_END_SECONDS = 90


class Allocation:
    """The first job, which has all hosts at its start, and the further ones for single hosts."""

    def __init__(self, slurm: Slurm, job: int, folder: JobFolder, log: Path) -> None:
        self.job, self.folder, self.cluster = job, folder, slurm.cluster
        self._slurm, self._log, self._plan = slurm, log, folder.load_plan()
        self._surveyor = Surveyor(slurm, job, folder, self._plan.is_borrowed)
        self._may_requeue = self._plan.is_supervised and not self._plan.is_borrowed
        self._leaving: set[Note] = set()
        """Hosts to start again when they have ended."""
        self._renewed = -1
        """The last generation that has left on notice. Its hosts may take a moment to end."""

    def roll(self, submit: Submit) -> Roll:
        if not self.folder.path.exists():
            raise self._removed()
        now, slots = self._surveyor.survey(), range(sum(self._plan.meshes.values()))
        self._slurm.cancel(now.outdated)
        if self._may_requeue and self._needs_requeue(now) and self._requeue(now):
            return Roll([None for _ in slots], f"{now.first}; it is queued again")
        self._check_alive(now)
        for note in self._leaving.intersection(now.notes):
            self._leaving.remove(note)
            self.folder.add(dataclasses.replace(note, kind="lost"))
        # Otherwise all hosts come back together, or none does.
        if now.first.state in ("RUNNING", "COMPLETED", "UNKNOWN") and not now.is_under_notice:
            further = None if self._plan.is_borrowed else submit
            Replacing(self._slurm, self.folder, now, further).advance()
        hosts = now.hosts if now.generation > self._renewed else {}
        return Roll([hosts.get(slot) for slot in slots], now.reason())

    def replace(self, host: Host, avoid: bool) -> None:
        """Leaves a note, which `roll` acts on until it has led to a host or a further job."""
        known = self.folder.notes()
        notes = [
            note
            for note in known
            if note.kind in ("up", "gone")
            and note.node == host.name
            and self.folder.read(note) == host.address
        ]
        if notes:
            note = max(notes, key=lambda note: (note.generation, note.job, note.serial))
            self.folder.change(note, kind="gone")
            if avoid:
                self.folder.add(dataclasses.replace(note, kind="avoid"))
            elif dataclasses.replace(note, kind="notice") not in known:
                self.folder.add(dataclasses.replace(note, kind="silent"))
            self.folder.add(dataclasses.replace(note, kind="lost"))

    def renew(self) -> bool:
        deadline = time.monotonic() + _END_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                self._surveyor.forget()
                if (comes_back := self._try_to_renew(self._surveyor.survey())) is not None:
                    return comes_back
            time.sleep(0.5)
        return False

    def kill(self) -> None:
        """From inside the first job it ends only the hosts, and the job ends with its script."""
        if not self.folder.path.exists():
            return  # It has been killed before.
        is_inside = own_allocation() == self.job
        if is_inside and not self._plan.is_borrowed and self._is_requeued():
            return  # This process is being ended so that the job can start again.
        self.folder.token.unlink(missing_ok=True)
        jobs = [note.job for note in self.folder.notes() if note.kind == "further"]
        keeps_first = is_inside or self._plan.is_borrowed
        jobs += [] if keeps_first else [self.job]
        deadline, pause, problem = time.monotonic() + _END_SECONDS, 0.05, ""
        while time.monotonic() < deadline:
            try:
                left = [job for job in self._slurm.statuses(jobs).values() if not job.has_ended]
                steps = self._slurm.steps(self.job, self.folder.step_name) if keeps_first else []
                self._slurm.cancel(job.job for job in left)
                self._slurm.cancel(steps, "KILL")
                if not left and not steps:
                    shutil.rmtree(self.folder.path, ignore_errors=True)
                    return
                problem = "; ".join(map(str, left)) or f"the steps {' '.join(steps)} still run"
            except ConnectionError as error:
                problem = str(error)
            time.sleep(pause := min(1.5 * pause, 2))
        raise JobError(f"the job has not ended after {_END_SECONDS} s: {problem}; see squeue")

    def _try_to_renew(self, now: Survey) -> bool | None:
        """None while the job is ending, since SLURM says why only afterwards."""
        first = now.first
        if first.state in ("CANCELLED", "UNKNOWN"):
            return False
        if not (first.has_ended or first.is_ending or now.find("notice", "over", job=self.job)):
            # The job has been requeued already, or the notice was not SLURM's. It keeps its place.
            self._leaving = {dataclasses.replace(n, kind="gone") for n in now.find("up", "gone")}
            return True
        self._renewed = now.generation
        if first.restarts > now.generation:
            return not first.has_ended
        return None if first.is_ending else self._requeue(now)

    def _is_requeued(self) -> bool:
        with contextlib.suppress(ConnectionError):
            own = int(os.environ.get("SLURM_RESTART_COUNT", 0))
            return self._slurm.status(self.job).restarts > own
        return False

    def _needs_requeue(self, now: Survey) -> bool:
        first = now.first
        if first.has_lost_its_script:
            return any(note.node == first.batch_node for note in now.find("up", "gone"))
        # The launcher asks for single hosts, and no renewal, if it took some of them for lost.
        may_have_left = first.state in ("RUNNING", "COMPLETED", "TIMEOUT", "PREEMPTED")
        return may_have_left and now.is_under_notice and not now.hosts and bool(now.find("lost"))

    def _requeue(self, now: Survey) -> bool:
        """The survey may be old, and the keeper or SLURM may do it at the same moment."""

        def is_done() -> bool:
            return self._slurm.status(self.job).restarts > now.first.restarts

        self._surveyor.forget()
        if is_done() or (refusal := self._slurm.requeue(self.job)) is None or is_done():
            return True
        warn(f"SLURM job {self.job} cannot be queued again: {refusal}")
        self._may_requeue = False
        return False

    def _check_alive(self, now: Survey) -> None:
        first, began = now.first, now.find("began", job=self.job)
        if began and (trouble := self.folder.trouble(began[0])):
            raise JobError(f"SLURM job {self.job}: {trouble}{self._last_words()}")
        if not self.folder.token.exists():
            raise self._removed()
        is_over = bool(now.find("over", job=self.job)) or now.generation < first.restarts
        if not (first.has_ended or (first.state == "RUNNING" and is_over)):
            return
        # Its own hosts may all have been set aside, and be replaced in further jobs.
        goes_on = any(not now.status(note.job).has_ended for note in now.find("further"))
        if goes_on and first.state in ("RUNNING", "COMPLETED", "UNKNOWN"):
            return
        if not first.has_ended:
            raise JobError(f"the hosts of SLURM job {self.job} have ended{self._last_words()}")
        if not began and first.state == "FAILED" and not self._last_words():
            raise JobError(
                f"{first} and left no output; its nodes may be unable to see {self._log.parent} "
                f"or {self.folder.path}, so work in a folder that all nodes share"
            )
        raise JobError(f"{first}{self._last_words()}")

    def _removed(self) -> JobError:
        return JobError(f"SLURM job {self.job} has ended, or {self.folder.path} was removed")

    def _last_words(self) -> str:
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            if lines := log.read().decode(errors="replace").strip().splitlines()[-8:]:
                return "\n  ".join([f". {self._log} ends with:", *lines])
        return ""
