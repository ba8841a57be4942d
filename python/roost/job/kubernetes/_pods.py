"""Reads what Kubernetes says of pods and Jobs."""

from __future__ import annotations

from dataclasses import dataclass, field

from roost.job._errors import JobError
from roost.job.kubernetes._api import Api, Object
from roost.job.kubernetes._manifests import GENERATION_LABEL, MESH_LABEL, RANK_LABEL

FAILURE_COUNT = "batch.kubernetes.io/job-index-failure-count"
_INDEX = "batch.kubernetes.io/job-completion-index"
_INVALID = ("InvalidImageName", "ErrImageNeverPull")
_STARTING = (None, "ContainerCreating", "PodInitializing")


class Pod:
    def __init__(self, data: Object) -> None:
        metadata, self._status = data["metadata"], data.get("status", {})
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.labels: dict[str, str] = metadata.get("labels", {})
        self.annotations: dict[str, str] = metadata.get("annotations", {})
        self.created: str = metadata["creationTimestamp"]
        self.node: str | None = data["spec"].get("nodeName")
        self.ip: str | None = self._status.get("podIP")
        self.generation = int(self.labels.get(GENERATION_LABEL, 0))
        self.is_leaving = "deletionTimestamp" in metadata
        self.has_ended = self._status.get("phase") in ("Succeeded", "Failed")
        self.is_live = not (self.is_leaving or self.has_ended)
        self.is_running = not self.has_ended and any(
            "running" in each["state"] for each in self._status.get("containerStatuses", [])
        )
        is_ready = self._condition("Ready").get("status") == "True"
        self.is_up = self.is_live and is_ready and self.ip is not None

    @property
    def is_invalid(self) -> bool:
        """Whether its template can never work."""
        return any(state.get("reason") in _INVALID for state in self._states("waiting"))

    @property
    def is_held_up(self) -> bool:
        """Whether it waits for what the kubelet retries, like a failed pull or a missing Secret."""
        return any(state.get("reason") not in _STARTING for state in self._states("waiting"))

    @property
    def has_crashed(self) -> bool:
        # Above 128 it was a signal; 128 is a command that could not be started.
        return not self.is_leaving and any(
            0 < state["exitCode"] <= 128 for state in self._states("terminated")
        )

    def problem(self) -> str:
        """Returns why it is not up, if its status says so."""
        for state in self._states("terminated"):
            if state["exitCode"] != 0:
                return f"exited with {state['exitCode']} ({_reason_of(state)})"
        for state in self._states("waiting"):
            if state.get("reason") not in _STARTING:
                return _reason_of(state)
        if (scheduled := self._condition("PodScheduled")).get("status") == "False":
            return _reason_of(scheduled)
        return (
            _reason_of(self._status)
            or "has ended" * self.has_ended
            or "is ending" * self.is_leaving
        )

    def _condition(self, kind: str) -> Object:
        return next((c for c in self._status.get("conditions", []) if c["type"] == kind), {})

    def _states(self, kind: str) -> list[Object]:
        statuses = self._status.get("initContainerStatuses", [])
        statuses = [*statuses, *self._status.get("containerStatuses", [])]
        return [each["state"][kind] for each in statuses if kind in each.get("state", {})]


@dataclass
class Rank:
    """The objects that belong to one rank of a mesh."""

    mesh: str
    index: int
    job: Object | None = None
    """The newest Job that has this rank."""
    generation: int = 0
    is_spent: bool = True
    """Kubernetes will start no more pods for it."""
    pods: list[Pod] = field(default_factory=list)
    """The newest first."""

    @property
    def is_up(self) -> bool:
        return any(pod.is_up and pod.generation >= self.generation for pod in self.pods)

    @property
    def has_ended(self) -> bool:
        return self.is_spent and not any(pod.is_running for pod in self.pods)


def ranks_of(mesh: str, count: int, jobs: list[Object], pods: list[Pod]) -> list[Rank]:
    """Sorts the objects of a mesh whose pods Roost makes."""
    ranks = [Rank(mesh, index) for index in range(count)]
    for job in jobs:
        labels, status = job["metadata"]["labels"], job.get("status", {})
        if labels.get(MESH_LABEL) != mesh:
            continue
        generation, first = int(labels.get(GENERATION_LABEL, 0)), int(labels.get(RANK_LABEL, 0))
        spent = _indexes(status.get("completedIndexes")) | _indexes(status.get("failedIndexes"))
        has_ended = bool(ending_of(job)) or "deletionTimestamp" in job["metadata"]
        for index, rank in enumerate(ranks[first : first + job["spec"]["completions"]]):
            if generation >= rank.generation:
                rank.job, rank.generation = job, generation
                rank.is_spent = has_ended or index in spent
    for pod in sorted(pods, key=lambda pod: (pod.generation, pod.created), reverse=True):
        index = int(pod.labels.get(RANK_LABEL) or pod.annotations.get(_INDEX) or count)
        if pod.labels.get(MESH_LABEL) == mesh and index < count:
            ranks[index].pods.append(pod)
    return ranks


@dataclass(frozen=True)
class FoundPods:
    """A mesh of pods that the user runs."""

    port: int
    selector: str
    rank_label: str

    def ranks(self, api: Api, mesh: str, count: int) -> list[Rank]:
        ranks = [Rank(mesh, index) for index in range(count)]
        for pod in map(Pod, api.find("pods", labelSelector=self.selector)):
            label = pod.labels.get(self.rank_label, "")
            if not label.isdecimal():
                raise JobError(
                    f"the pod {pod.name} has no number in its label {self.rank_label}; "
                    "give pod_rank_label, or a label_selector that leaves it out"
                )
            if int(label) < count:
                ranks[int(label)].pods.append(pod)
        for index, rank in enumerate(ranks):
            if len(names := [pod.name for pod in rank.pods if pod.is_up]) > 1:
                raise JobError(f"{' and '.join(names)} have rank {index}; narrow label_selector")
        return ranks


def ending_of(job: Object) -> str:
    for condition in job.get("status", {}).get("conditions", []):
        if condition["type"] in ("Complete", "Failed") and condition["status"] == "True":
            return _reason_of(condition) or str(condition["type"])
    return ""


def last_warning(events: list[Object], name: str) -> str:
    about = [
        event
        for event in events
        # Roost uses no DNS, and a probe fails until the host listens.
        if event["involvedObject"].get("name") == name
        and event.get("reason") not in ("MissingClusterDNS", "Unhealthy")
    ]
    return _reason_of(max(about, key=lambda event: event.get("lastTimestamp") or "", default={}))


def _indexes(ranges: str | None) -> set[int]:
    """Reads a text like 1,3-5."""
    bounds = [part.split("-") for part in (ranges or "").split(",") if part]
    return {index for pair in bounds for index in range(int(pair[0]), int(pair[-1]) + 1)}


def _reason_of(state: Object) -> str:
    return ": ".join(state[key].strip() for key in ("reason", "message") if state.get(key))
