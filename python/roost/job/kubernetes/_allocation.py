"""The Jobs, pods and Secret of a job that has been launched.

Each mesh has an indexed Job, which owns its pods. The Jobs together own the Secret, so Kubernetes
removes it with the last of them. A host is replaced by a further Job of one pod, because the mesh's
own backs off for minutes, never starts an index again that has succeeded, and cannot avoid a node.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from functools import partial

from roost._common.addresses import join_address
from roost._common.tokens import new_token, user_token
from roost.actor._workers import Host
from roost.job._allocation import Allocation, Listing, Started
from roost.job._errors import JobError, polling, retry_while_busy
from roost.job._replacement import Instance, State
from roost.job.kubernetes._api import Api, Object, Place, Refusal, ignoring_absence
from roost.job.kubernetes._diagnosis import Diagnosis
from roost.job.kubernetes._forward import Forward, check_tunnel
from roost.job.kubernetes._manifests import (
    JOB_LABEL,
    RETRIES,
    replacement_manifest,
    secret_manifest,
)
from roost.job.kubernetes._pods import FAILURE_COUNT, FoundPods, Pod, Rank, ranks_of

_KUBELET_SECONDS = 20
_DELETE_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Mesh:
    size: int
    port: int
    source: Object | FoundPods
    """The manifest of its Job, or how to find the user's own pods."""


@dataclasses.dataclass
class _Session:
    """What belongs to one process, and is not pickled."""

    api: Api
    diagnosis: Diagnosis = dataclasses.field(default_factory=Diagnosis)
    ranks: list[Rank] = dataclasses.field(default_factory=list)
    """By slot, from the latest listing."""
    forwards: dict[str, Forward] = dataclasses.field(default_factory=dict)


class KubernetesAllocation(Allocation):
    def __init__(self, api: Api, name: str, meshes: Mapping[str, Mesh], once: bool) -> None:
        super().__init__()
        self._place: Place = api.place
        self._name, self._selector = name, f"{JOB_LABEL}={name}"
        self._meshes, self._once = meshes, once
        self._manifests = {n: m.source for n, m in meshes.items() if isinstance(m.source, dict)}
        self._secret_owners: set[str] = set()
        self._last_up: dict[int, tuple[str, int]] = {}  # A pod's uid and generation, by slot.
        self._open_session: _Session | None = _Session(api)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_open_session": None}

    @property
    def _session(self) -> _Session:
        self._open_session = self._open_session or _Session(Api(self._place))
        return self._open_session

    @property
    def _api(self) -> Api:
        return self._session.api

    def create(self, timeout: float | None) -> None:
        """Submits all objects, or leaves none."""
        if not self._manifests:
            return
        # A job has one token, and pods that the user runs have theirs already.
        token = new_token() if len(self._manifests) == len(self._meshes) else user_token()
        try:
            secret = secret_manifest(self._name, token.decode())
            retry_while_busy(partial(self._api.create, "secrets", secret), timeout)
            for manifest in self._manifests.values():
                retry_while_busy(partial(self._submit, manifest), timeout)
        except BaseException as error:
            with contextlib.suppress(JobError, ConnectionError):
                self._delete_all(grace=1)  # This fails at once if the server is out of reach.
                self.release()
            if isinstance(error, ConnectionError):
                raise JobError(str(error)) from None
            raise

    def token(self) -> bytes:
        if not self._manifests:
            return user_token()
        return base64.b64decode(self._api.get("secrets", self._name)["data"]["token"])

    def list_hosts(self) -> Listing:
        try:
            return self._list()
        except JobError as error:
            is_locked_out = isinstance(error, Refusal) or self._open_session is None
            if is_locked_out and self.was_complete:  # Credentials lapse, and the job goes on.
                raise ConnectionError(str(error)) from None
            raise

    def start_host(self, slot: int, avoided: Collection[str]) -> Started:
        rank = self._session.ranks[slot]
        if rank.mesh not in self._manifests:
            return Started.NOT_NOW
        self.token()  # This raises if the Secret is gone, for which a pod would wait for ever.
        generation = 1 + max([rank.generation, *(pod.generation for pod in rank.pods)])
        self._submit(
            replacement_manifest(self._manifests[rank.mesh], rank.index, generation, avoided)
        )
        for pod in rank.pods:
            self._delete_pod(pod.name, for_good=True)
        return Started.QUEUED

    def end_host(self, instance: Instance) -> None:
        """Until a replacement has been submitted, the pod's own Job may still start another."""
        ranks = self._session.ranks
        if self._manifests and isinstance(instance.id, tuple):
            is_superseded = bool(ranks) and instance.generation < ranks[instance.slot].generation
            self._delete_pod(instance.id[0], for_good=is_superseded)

    def restart(self) -> bool:
        return True

    def release(self) -> None:
        if self._manifests:
            self._delete_and_wait()
        if self._open_session is not None:
            self._close_forwards(keep=())

    def _list(self) -> Listing:
        session = self._session
        jobs, pods = self._find("jobs"), [Pod(pod) for pod in self._find("pods")]
        if self._manifests and not jobs:
            raise JobError(f"{self._name} has ended, or was deleted")
        with contextlib.suppress(Refusal):  # A submission may have got only half way.
            for job in jobs:
                self._give_secret_to(job)
        session.ranks = [
            rank
            for name, mesh in self._meshes.items()
            for rank in (
                mesh.source.ranks(session.api, name, mesh.size)
                if isinstance(mesh.source, FoundPods)
                else ranks_of(name, mesh.size, jobs, pods)
            )
        ]
        slots = [self._instances(slot, rank) for slot, rank in enumerate(session.ranks)]
        self._close_forwards(keep={pod.uid for rank in session.ranks for pod in rank.pods})
        reason = session.diagnosis.explain(session.api, session.ranks, self.was_complete)
        ended = [rank.has_ended for rank in session.ranks if rank.mesh in self._manifests]
        # An ended Job lingers for a while, in which its hosts can still be replaced.
        has_ended = bool(ended) and (all if self._once else any)(ended)
        return Listing(slots, reason, f"{self._name} has ended: {reason}" if has_ended else "")

    def _instances(self, slot: int, rank: Rank) -> list[Instance]:
        """A pod's id is its name with its uid, and a Job's is its uid."""
        instances = []
        last_uid, last_generation = self._last_up.get(slot, ("", -1))
        for pod in rank.pods:
            state = State.STARTING if pod.is_live else State.ENDED
            if pod.is_up and pod.generation >= rank.generation:
                state, self._last_up[slot] = State.UP, (pod.uid, pod.generation)
            elif pod.uid == last_uid and pod.is_running and pod.ip:
                # A pod that is leaving still finishes its step. And heartbeats show better than a
                # node's status whether one that is not ready is lost.
                state = State.LEAVING
            is_usable = state in (State.UP, State.LEAVING)
            host = self._host(pod, self._meshes[rank.mesh].port) if is_usable else None
            identity = pod.name, pod.uid
            instances.append(Instance(slot, pod.generation, identity, state, pod.node, host))
        if rank.job and not any(p.is_live and p.generation >= rank.generation for p in rank.pods):
            # The Job stands for its next pod. One whose pod has been up is not worth waiting for.
            was_up = last_generation >= rank.generation
            state = State.ENDED if rank.is_spent or was_up else State.STARTING
            instances.insert(0, Instance(slot, rank.generation, rank.job["metadata"]["uid"], state))
        return instances

    def _host(self, pod: Pod, port: int) -> Host:
        address, forwards = join_address(str(pod.ip), port), self._session.forwards
        if self._api.is_inside:
            return Host(address, pod.name)
        if pod.is_up and not forwards:
            # Later on, a missing permission would only look like a host that does not answer.
            try:
                check_tunnel(self._api, pod.name, port)
            except Refusal as refusal:
                if refusal.status in (401, 403):
                    raise
        if pod.uid not in forwards:
            forwards[pod.uid] = Forward(self._api, pod.name, port)
        return Host(address, pod.name, forwards[pod.uid].address)

    def _close_forwards(self, keep: Collection[str]) -> None:
        for uid in self._session.forwards.keys() - keep:
            self._session.forwards.pop(uid).close()

    def _submit(self, manifest: Object) -> None:
        self._give_secret_to(self._api.create("jobs", manifest))

    def _give_secret_to(self, job: Object) -> None:
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        if uid not in self._secret_owners:
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
            self._api.patch("secrets", self._name, ownerReferences=[owner])
            self._secret_owners.add(uid)

    def _delete_pod(self, name: str, for_good: bool) -> None:
        """The selector spares the user's own pods."""
        if for_good:  # A Job gives up an index whose pod fails with no retries left.
            with ignoring_absence():
                self._api.patch("pods", name, annotations={FAILURE_COUNT: str(RETRIES)})
        self._api.delete(
            "pods", labelSelector=self._selector, fieldSelector=f"metadata.name={name}"
        )

    def _delete_and_wait(self) -> None:
        for waited in polling(_DELETE_SECONDS, longest_pause=2):
            try:
                # A node that is lost never confirms the end of its pods. A grace of 0 needs none.
                self._delete_all(grace=1 if waited < _KUBELET_SECONDS else 0)
                if not self._find("pods"):
                    return
                problem = "its pods are still there"
            except ConnectionError as error:
                problem = str(error)
        raise JobError(
            f"cannot end {self._name}: {problem}. Run `kubectl delete jobs,secrets "
            f"-n {self._place.namespace} -l {self._selector}`"
        )

    def _delete_all(self, grace: int) -> None:
        try:
            # Pods first: their Job's end would give them the full grace, and a kubelet keeps to it.
            self._api.delete("pods", labelSelector=self._selector, gracePeriodSeconds=grace)
            self._api.delete("jobs", labelSelector=self._selector)
        except Refusal:
            self._api.delete("secrets", self._name)  # It may be all that the role allowed.
            raise
        self._api.delete("secrets", self._name)

    def _find(self, kind: str) -> list[Object]:
        return self._api.find(kind, labelSelector=self._selector) if self._manifests else []
