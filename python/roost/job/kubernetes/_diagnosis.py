"""Says why pods are not up, and decides when a launch is not worth waiting for."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence

from roost.job._errors import JobError
from roost.job.kubernetes._api import Api, Object, Refusal
from roost.job.kubernetes._pods import Rank, ending_of, last_warning

# A kubelet's pauses between tries grow to 5 minutes, and a pod shows the last failure for all of
# the next pull, which may be of many gigabytes.
HELD_UP_SECONDS = 1800
CRASHES = 3  # Of one rank. A single one may be the node's fault, or an init container's bad luck.
_REASONS_SHOWN = 3
_REFUSED = re.compile("forbidden|invalid|denied")
# Other pods end and free the quota, and a new namespace gets its accounts a moment later.
_REFUSED_FOR_NOW = re.compile("exceeded quota|status unknown for quota|looking up service account")


class Diagnosis:
    def __init__(self) -> None:
        self._started_meshes: set[str] = set()
        self._held_up_since: dict[str, float] = {}

    def explain(self, api: Api, ranks: Sequence[Rank], was_complete: bool) -> str:
        """Returns why ranks have no pod that is up. Raises JobError if a mesh can never start."""

        @functools.cache
        def warnings() -> list[Object]:
            with contextlib.suppress(Refusal):
                return api.find("events", fieldSelector="type=Warning")
            return []

        self._started_meshes.update(rank.mesh for rank in ranks if rank.is_up)
        subjects: dict[str, str] = {}  # For each reason, the first object that has it.
        for rank in (each for each in ranks if not each.is_up):
            subject, reason, is_hopeless = self._diagnose(rank, warnings)
            if is_hopeless and rank.job is not None and rank.generation == 0 and not was_complete:
                raise JobError(f"{subject}: {reason}")
            if reason:
                subjects.setdefault(reason, subject)
        shown = list(subjects.items())[:_REASONS_SHOWN]
        return "; ".join(f"{subject}: {reason}" for reason, subject in shown)

    def _diagnose(self, rank: Rank, warnings: Callable[[], list[Object]]) -> tuple[str, str, bool]:
        """Returns the object that is at fault, why, and whether waiting is hopeless."""
        if pod := next((pod for pod in rank.pods if pod.generation >= rank.generation), None):
            if rank.mesh in self._started_meshes:
                is_hopeless = False
            elif pod.has_crashed:
                is_hopeless = sum(each.has_crashed for each in rank.pods) >= CRASHES
            else:
                is_hopeless = pod.is_invalid or (pod.is_held_up and self._is_overdue(rank.mesh))
            return (
                f"pod {pod.name}",
                pod.problem() or last_warning(warnings(), pod.name),
                is_hopeless,
            )
        if (job := rank.job) is None:
            return f"rank {rank.index} of {rank.mesh}", "has no pod", False
        name = job["metadata"]["name"]
        reason = "is suspended" if job["spec"].get("suspend") else ending_of(job)
        reason = reason or last_warning(warnings(), name)
        # A quota or a policy refuses the first pods of the Job.
        is_refused = not job.get("status", {}).get("failed") and bool(_REFUSED.search(reason))
        is_final = is_refused and (not _REFUSED_FOR_NOW.search(reason) or self._is_overdue(name))
        return f"Job {name}", reason, is_final

    def _is_overdue(self, name: str) -> bool:
        now = time.monotonic()
        return now - self._held_up_since.setdefault(name, now) >= HELD_UP_SECONDS
