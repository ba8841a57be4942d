"""Which pods serve as a job's hosts, and how this process reaches them."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from roost._common.addresses import join_address
from roost.actor._workers import Host
from roost.job._hosts import JobError, Roll
from roost.job._kubernetes_api import Api, Object, Refusal
from roost.job._kubernetes_forward import Forward, open_tunnel
from roost.job._kubernetes_pods import Pod, Slot, ending_of, last_warning

# A kubelet's pauses between tries grow to 5 minutes, and a pod shows the last failure for all of
# the next pull, which may be of many gigabytes.
HELD_UP_SECONDS = 1800
CRASHES = 3  # Of one rank. A single one may be the node's fault, or an init container's bad luck.
_REASONS_SHOWN = 3
_REFUSED = re.compile("forbidden|invalid|denied")
# Other pods end and free the quota, and a new namespace gets its accounts a moment later.
_REFUSED_FOR_NOW = re.compile("exceeded quota|status unknown for quota|looking up service account")


@dataclass(frozen=True)
class FoundPods:
    """A mesh of pods that the user runs."""

    port: int
    selector: str
    rank_label: str

    def slots(self, api: Api, count: int) -> list[Slot]:
        slots = [Slot(is_spent=False) for _ in range(count)]
        for pod in map(Pod, api.find("pods", labelSelector=self.selector)):
            label = pod.labels.get(self.rank_label, "")
            if not label.isdecimal():
                raise JobError(
                    f"the pod {pod.name} has no number in its label {self.rank_label}; "
                    "give pod_rank_label, or a label_selector that leaves it out"
                )
            if int(label) < count:
                slots[int(label)].pods.append(pod)
        for rank, slot in enumerate(slots):
            if len(names := [pod.name for pod in slot.pods if pod.is_up]) > 1:
                raise JobError(f"{' and '.join(names)} have rank {rank}; narrow label_selector")
        return slots


@dataclass(frozen=True)
class Seat:
    """Where a pod that was listed has served."""

    mesh: str
    rank: int
    pod: Pod


class RollCall:
    """Belongs to one process, and is never pickled."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.seats: dict[str, Seat] = {}
        self._listed: set[str] = set()
        self._forwards: dict[str, Forward] = {}
        self._may_forward = False
        self._has_started: set[str] = set()
        self._held_up_since: dict[str, float] = {}

    def forget_listed(self) -> None:
        """So that only pods that are ready, and not leaving, are listed next."""
        self._listed.clear()

    def close(self) -> None:
        while self._forwards:
            self._forwards.popitem()[1].close()

    def take(
        self, meshes: Mapping[str, list[Slot]], ports: Mapping[str, int], was_whole: bool
    ) -> Roll:
        hosts: list[Host | None] = []
        listed: set[str] = set()
        absent: list[tuple[str, int, Slot]] = []
        for mesh, slots in meshes.items():
            for rank, slot in enumerate(slots):
                if (pod := self._serving(slot)) is None:
                    hosts.append(None)
                    absent.append((mesh, rank, slot))
                    continue
                hosts.append(self._host(pod, ports[mesh]))
                listed.add(pod.uid)
                self.seats[pod.name] = Seat(mesh, rank, pod)
            if any(pod.is_up for slot in slots for pod in slot.pods):
                self._has_started.add(mesh)
        self._listed = listed
        present = {pod.uid for slots in meshes.values() for slot in slots for pod in slot.pods}
        for uid in self._forwards.keys() - present:
            self._forwards.pop(uid).close()
        return Roll(hosts, self._explain(absent, was_whole))

    def _serving(self, slot: Slot) -> Pod | None:
        # A pod that is leaving still finishes its step. And heartbeats tell better than a node's
        # status whether one that is not ready is lost.
        staying = (
            pod for pod in slot.pods if pod.uid in self._listed and pod.is_running and pod.ip
        )
        current = (pod for pod in slot.pods if pod.is_up and pod.generation >= slot.generation)
        return next(current, None) or next(staying, None)

    def _host(self, pod: Pod, port: int) -> Host:
        address = join_address(str(pod.ip), port)
        if self.api.is_inside:
            return Host(address, pod.name)
        if not self._may_forward:
            # Later on, a refusal would only look like a host that does not answer.
            try:
                open_tunnel(self.api, pod.name, port).close()
            except Refusal as refusal:
                if refusal.status in (401, 403):
                    raise
            self._may_forward = True
        if pod.uid not in self._forwards:
            self._forwards[pod.uid] = Forward(self.api, pod.name, port)
        return Host(address, pod.name, self._forwards[pod.uid].address)

    def _explain(self, absent: list[tuple[str, int, Slot]], was_whole: bool) -> str:
        """Raises JobError for a mesh that can never start."""

        @functools.cache
        def warnings() -> list[Object]:
            with contextlib.suppress(Refusal):
                return self.api.find("events", fieldSelector="type=Warning")
            return []

        reasons: dict[str, str] = {}  # Each with the first object that it holds for.
        for mesh, rank, slot in absent:
            pod = next((pod for pod in slot.pods if pod.generation >= slot.generation), None)
            if pod is not None:
                subject = f"pod {pod.name}"
                reason = pod.trouble() or last_warning(warnings(), pod.name)
                is_hopeless = mesh not in self._has_started and self._is_hopeless(pod, slot, mesh)
            elif slot.job is not None:
                name, status = slot.job["metadata"]["name"], slot.job.get("status", {})
                subject = f"Job {name}"
                reason = "is suspended" if slot.job["spec"].get("suspend") else ending_of(slot.job)
                reason = reason or last_warning(warnings(), name)
                # A quota or a policy refuses the pods, and they are not mere replacements.
                is_hopeless = not status.get("failed") and bool(_REFUSED.search(reason))
                if is_hopeless and _REFUSED_FOR_NOW.search(reason):
                    is_hopeless = self._has_waited_enough(name)
            else:
                subject, reason, is_hopeless = f"rank {rank} of {mesh}", "has no pod", False
            is_first_start = slot.job is not None and slot.generation == 0 and not was_whole
            if is_hopeless and is_first_start:
                raise JobError(f"{subject}: {reason}")
            if reason:
                reasons.setdefault(reason, subject)
        shown = list(reasons.items())[:_REASONS_SHOWN]
        return "; ".join(f"{subject}: {reason}" for reason, subject in shown)

    def _is_hopeless(self, pod: Pod, slot: Slot, mesh: str) -> bool:
        if pod.has_crashed:
            return sum(each.has_crashed for each in slot.pods) >= CRASHES
        return pod.is_mistaken or (pod.is_held_up and self._has_waited_enough(mesh))

    def _has_waited_enough(self, name: str) -> bool:
        now = time.monotonic()
        return now - self._held_up_since.setdefault(name, now) >= HELD_UP_SECONDS
