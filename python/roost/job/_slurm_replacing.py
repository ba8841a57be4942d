"""Finds a place for a lost host: its own node, an unused one, and then a further job."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection

from roost.job._hosts import JobError
from roost.job._slurm_commands import Slurm, warn
from roost.job._slurm_folder import JobFolder, Note
from roost.job._slurm_survey import Survey

_RETRY_SECONDS = 60  # For a host to come back on a node, and between refused submissions.

Submit = Callable[[int, int, Collection[str]], int]
"""Takes the generation, the slot and the nodes to exclude, and gives the job."""


class Replacing:
    """Takes each request one step on. A node that SLURM has yet to give up needs several."""

    def __init__(self, slurm: Slurm, folder: JobFolder, now: Survey, submit: Submit | None) -> None:
        self._slurm, self._folder, self._now, self._submit = slurm, folder, now, submit
        self._shunned = set(now.shunned)
        self._busy = {host.name for host in now.hosts.values()}
        self._busy |= {note.node for note in now.find("lost", "again")}

    def advance(self) -> None:
        if stillborn := [note for note in self._now.find("further") if self._gave_no_host(note)]:
            for note in stillborn:
                self._ask_again(note)
            return  # The survey lacks these requests.
        for request in self._now.find("lost", "again", "failed", "refused"):
            if self._is_met(request):
                self._folder.remove(request)
            elif not self._is_under_way(request):
                self._place(request)

    def _gave_no_host(self, further: Note) -> bool:
        has_ended = self._now.status(further.job).has_ended
        return has_ended and not self._now.find("up", "gone", job=further.job)

    def _ask_again(self, further: Note) -> None:
        if not self._folder.change(further, kind="refused"):
            return
        status = self._now.status(further.job)
        if status.state == "FAILED":
            for node in status.nodes:
                self._folder.add(dataclasses.replace(further, kind="avoid", node=node))
        troubles = map(self._folder.trouble, self._now.find("began", job=further.job))
        reason = "; ".join(filter(None, [str(status), *troubles]))
        warn(f"no host yet in place of {further.node}: {reason}")

    def _is_met(self, request: Note) -> bool:
        if request.slot in self._now.hosts:
            return True
        return request.kind == "lost" and any(
            note.slot == request.slot
            and (note.kind != "further" or self._is_later_and_alive(note.job, request.job))
            for note in self._now.find("again", "failed", "refused", "further")
        )

    def _is_later_and_alive(self, job: int, than: int) -> bool:
        return job > than and not self._now.status(job).has_ended

    def _is_under_way(self, request: Note) -> bool:
        if time.time() > request.serial + _RETRY_SECONDS:
            return False
        has_node = request.node in self._now.status(request.job).nodes
        return request.kind == "refused" or (request.kind == "again" and has_node)

    def _place(self, request: Note) -> None:
        first = self._now.first
        if request.kind in ("again", "failed"):
            self._shunned.add(request.node)
            self._folder.add(dataclasses.replace(request, kind="avoid"))
        notices = [n for n in self._now.find("notice", job=request.job) if n.slot == request.slot]
        is_leaving = bool(notices) and request.job != first.job  # And its job with it.
        if not is_leaving:
            for notice in notices:
                self._folder.remove(notice)
        places = [] if is_leaving else [(request.job, request.node)]
        places += [(first.job, node) for node in first.nodes if node not in self._busy]
        job, node = next((place for place in places if self._is_usable(*place)), (None, ""))
        is_alive = not self._now.status(request.job).has_ended
        if request.job not in (job, first.job) and is_alive and not is_leaving:
            self._slurm.cancel([request.job])
        if job is not None:
            self._busy.add(node)
            self._folder.change(request, kind="again", job=job, serial=int(time.time()), node=node)
        elif self._submit is None:
            self._folder.remove(request)
        else:
            self._ask_for_a_job(request, self._submit)

    def _is_usable(self, job: int, node: str) -> bool:
        status = self._now.status(job)
        has_keeper = status.state == "RUNNING" and not self._now.find("over", job=job)
        return has_keeper and node in status.nodes and node not in self._shunned

    def _ask_for_a_job(self, request: Note, submit: Submit) -> None:
        # Until the answer is there, so that no failure in between leads to a second job at once.
        refused = dataclasses.replace(request, kind="refused", serial=int(time.time()))
        if not self._folder.change(request, kind=refused.kind, serial=refused.serial):
            return
        taken = {node for job in self._now.jobs.values() if not job.has_ended for node in job.nodes}
        excluded = {*self._shunned, *taken, *self._slurm.excluded_nodes(self._now.first.job)}
        try:
            job = submit(request.generation, request.slot, excluded)
        except JobError as error:
            warn(f"no host yet in place of {request.node}: {error}")
        else:
            self._folder.change(refused, kind="further", job=job)
