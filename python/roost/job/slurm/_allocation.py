"""A SLURM job that has been launched, as its controller sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from roost._common.stderr import warn
from roost._common.tokens import read_token
from roost.job._allocation import Allocation, Listing, Started
from roost.job._errors import JobError, polling
from roost.job._replacement import Instance, State
from roost.job.slurm._commands import Slurm, own_allocation
from roost.job.slurm._folder import JobFolder, Record
from roost.job.slurm._sbatch import Sbatch
from roost.job.slurm._snapshot import Snapshot

_END_SECONDS = 90
_LONGEST_PAUSE_SECONDS = 15


class SlurmAllocation(Allocation):
    """The main job, which has all hosts at its start, and the extra jobs for single hosts."""

    def __init__(self, slurm: Slurm, job: int, sbatch: Sbatch, log: Path) -> None:
        super().__init__()
        self._slurm, self._job, self._sbatch, self._log = slurm, job, sbatch, log
        self._folder: JobFolder = sbatch.folder
        self._plan = self._folder.load_plan()
        self._may_requeue = self._plan.has_launcher and not self._plan.is_users_job
        self._left_at_restart = -1
        """The hosts from up to this many restarts have left, though they may not have ended yet."""
        self._last: Snapshot | None = None
        self._asked_at = self._changed_at = -math.inf

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_last": None}  # Its times are from this machine's clock.

    def token(self) -> bytes:
        return read_token(self._folder.token)

    def list_hosts(self) -> Listing:
        if not self._folder.path.exists():
            raise JobError(self._removed())
        now = self._snapshot()
        if self._has_lost_its_script(now) and self._may_requeue and self._requeue(now):
            return Listing([[] for _ in now.slots], f"{now.main}; it is queued again")
        if error := self._folder.start_error(now.restarts, self._job):
            raise JobError(f"SLURM job {self._job}: {error}{self._log_tail()}")
        if not self._folder.token.exists():
            raise JobError(self._removed())
        return Listing(self._slots(now), now.reason(), self._ending(now))

    def start_host(self, slot: int, avoided: Collection[str]) -> Started:
        """Tries the lost host's own node, then an unused one of the job, and then an extra job."""
        for node in avoided:  # So that a controller with an older copy of this object knows them.
            self._folder.add(Record("avoid", 0, self._job, node=node))
        now = self._snapshot()
        slots = self._slots(now)
        if now.is_under_notice:  # All hosts come back together, or none does.
            has_left = not any(each.state is State.UP for each in itertools.chain(*slots))
            may_run = now.main.state in ("RUNNING", "COMPLETED", "TIMEOUT", "PREEMPTED")
            is_requeued = has_left and may_run and self._may_requeue and self._requeue(now)
            return Started.QUEUED if is_requeued else Started.NOT_NOW
        if self._ending(now) or now.main.state not in ("RUNNING", "COMPLETED", "UNKNOWN"):
            return Started.NOT_NOW
        if not isinstance(old := slots[slot][0].id, Record):
            return Started.NOT_NOW  # The job has been requeued, and starts this host by itself.
        return self._place(old, now)

    def _place(self, old: Record, now: Snapshot) -> Started:
        avoided = {each.node for each in now.all_records if each.kind == "avoid"}
        new = dataclasses.replace(old, generation=old.generation + 1, serial=int(time.time()))
        # An extra job ends with its host's notice. The main job goes on, and so forgets it.
        notices = [each for each in now.find("notice", job=old.job) if each.slot == old.slot]
        is_leaving = bool(notices) and old.job != self._job
        for notice in [] if is_leaving else notices:
            self._folder.remove(notice)
        held = {slot[0].machine for slot in now.slots}
        places = [] if is_leaving else [(old.job, old.node)]
        places += [(self._job, node) for node in now.main.nodes if node not in held]
        usable = (p for p in places if p[1] not in avoided and now.can_start_on(*p))
        job, node = next(usable, (None, ""))
        if old.job not in (job, self._job) and not is_leaving and not now.jobs[old.job].has_ended:
            self._slurm.cancel([old.job])
        if job is not None:
            self._folder.add(dataclasses.replace(new, kind="start", job=job, node=node))
            return Started.IN_PLACE
        if self._plan.is_users_job:
            return Started.NOT_NOW
        taken = {node for each in now.jobs.values() if not each.has_ended for node in each.nodes}
        excluded = {*avoided, *taken, *self._slurm.excluded_nodes(self._job)}
        job = self._sbatch.submit_extra(new, self._slurm.cluster, excluded)
        self._folder.add(dataclasses.replace(new, kind="submitted", job=job, node=""))
        return Started.QUEUED

    def end_host(self, instance: Instance) -> None:
        """scancel cannot end one task of a step, so the next host on the node kills this one."""
        if isinstance(record := instance.id, Record) and record.kind == "up":
            self._folder.rename(record, "gone")
            if record.as_kind("notice") not in self._folder.records():
                self._folder.add(record.as_kind("kill"))

    def restart(self) -> bool:
        """Requeues the job, unless that is done or the notice did not come from SLURM."""
        for _ in polling(_END_SECONDS, longest_pause=0.5):
            self._last = None
            try:
                main = (now := self._snapshot()).main
                if main.state in ("CANCELLED", "UNKNOWN"):
                    return False
                is_leaving = main.is_ending or now.find("notice", "over", job=main.job)
                if not (main.has_ended or is_leaving):
                    return True
                self._left_at_restart = now.restarts
                if main.restarts > now.restarts:
                    return not main.has_ended
                if not main.is_ending:  # SLURM says only afterwards why a job has ended.
                    return self._requeue(now)
            except ConnectionError:
                continue
        return False

    def release(self) -> None:
        """From inside the main job it ends only the hosts, and the job ends with its script."""
        if not self._folder.path.exists():
            return
        is_inside = own_allocation() == self._job
        if is_inside and not self._plan.is_users_job and self._was_requeued():
            return  # This process is being ended so that the job can start again.
        self._folder.token.unlink(missing_ok=True)
        jobs = [each.job for each in self._folder.records() if each.kind == "submitted"]
        keeps_main = is_inside or self._plan.is_users_job
        jobs += [] if keeps_main else [self._job]
        for _ in polling(_END_SECONDS, longest_pause=2):
            try:
                left = [job for job in self._slurm.statuses(jobs).values() if not job.has_ended]
                steps = self._slurm.steps(self._job, self._folder.step_name) if keeps_main else []
                self._slurm.cancel(job.job for job in left)
                self._slurm.cancel(steps, "KILL")
                if not left and not steps:
                    shutil.rmtree(self._folder.path, ignore_errors=True)
                    return
                problem = "; ".join(map(str, left)) or f"the steps {' '.join(steps)} still run"
            except ConnectionError as error:
                problem = str(error)
        raise JobError(f"the job has not ended after {_END_SECONDS} s: {problem}; see squeue")

    def _snapshot(self) -> Snapshot:
        """Asks SLURM less and less often while nothing changes, since it serves a whole cluster."""
        records, now, last = self._folder.records(), time.monotonic(), self._last
        pause = min((now - self._changed_at) / 8, _LONGEST_PAUSE_SECONDS)
        if last is not None and records == last.all_records and now < self._asked_at + pause:
            return last
        jobs = self._slurm.statuses({self._job, *(each.job for each in records)})
        main = jobs[self._job]
        restarts = main.restarts
        # Hosts have a while to checkpoint after a requeue, and nobody restarts a user's job's.
        if main.is_ending or main.has_ended or self._plan.is_users_job:
            restarts = max((each.restarts for each in records), default=restarts)
        outdated = {r.job for r in records if r.kind == "submitted" and r.restarts < main.restarts}
        self._slurm.cancel(j for j in outdated if not (jobs[j].has_ended or jobs[j].is_ending))
        self._last = Snapshot(self._folder, self._plan.size, main, jobs, restarts, records)
        self._asked_at = now
        if last is None or (records, jobs) != (last.all_records, last.jobs):
            self._changed_at = now
        return self._last

    def _slots(self, now: Snapshot) -> list[list[Instance]]:
        if now.restarts > self._left_at_restart:
            return now.slots
        return [[dataclasses.replace(i, state=State.ENDED) for i in slot] for slot in now.slots]

    def _has_lost_its_script(self, now: Snapshot) -> bool:
        had_host = any(each.node == now.main.batch_node for each in now.find("up", "gone"))
        return now.main.has_lost_its_script and had_host

    def _was_requeued(self) -> bool:
        with contextlib.suppress(ConnectionError):
            own = int(os.environ.get("SLURM_RESTART_COUNT", 0))
            return self._slurm.status(self._job).restarts > own
        return False

    def _requeue(self, now: Snapshot) -> bool:
        """The snapshot may be old, and the supervisor or SLURM may do it at the same moment."""

        def is_done() -> bool:
            return self._slurm.status(self._job).restarts > now.main.restarts

        self._last = None
        if is_done() or (refusal := self._slurm.requeue(self._job)) is None or is_done():
            return True
        warn(f"SLURM job {self._job} cannot be queued again: {refusal}")
        self._may_requeue = False
        return False

    def _ending(self, now: Snapshot) -> str:
        main = now.main
        is_over = bool(now.find("over", job=self._job)) or now.restarts < main.restarts
        if not (main.has_ended or (main.state == "RUNNING" and is_over)):
            return ""
        # The main job's own hosts may all have been replaced by extra jobs.
        goes_on = any(not now.jobs[each.job].has_ended for each in now.find("submitted"))
        if goes_on and main.state in ("RUNNING", "COMPLETED", "UNKNOWN"):
            return ""
        if not main.has_ended:
            return f"the hosts of SLURM job {self._job} have ended{self._log_tail()}"
        if main.state == "FAILED" and not (now.find("began", job=self._job) or self._log_tail()):
            return (
                f"{main} and left no output; its nodes may be unable to see {self._log.parent} "
                f"or {self._folder.path}, so work in a folder that all nodes share"
            )
        return f"{main}{self._log_tail()}"

    def _removed(self) -> str:
        return f"SLURM job {self._job} has ended, or {self._folder.path} was removed"

    def _log_tail(self) -> str:
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            if lines := log.read().decode(errors="replace").strip().splitlines()[-8:]:
                return "\n  ".join([f". {self._log} ends with:", *lines])
        return ""
