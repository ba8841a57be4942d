"""Makes and deletes one job's objects.

Jobs own their pods, and together they own the Secret, so Kubernetes removes it with the last one.
"""

from __future__ import annotations

import base64
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from roost.job._hosts import JobError
from roost.job._kubernetes_api import Api, Object, Refusal
from roost.job._kubernetes_manifests import JOB_LABEL, RETRIES, secret_manifest
from roost.job._kubernetes_pods import FAILURE_COUNT, Pod, Slot, slots_of

_KUBELET_SECONDS = 20
_DELETE_SECONDS = 60


class Objects:
    def __init__(self, api: Api, name: str, meshes: Mapping[str, int]) -> None:
        self._api, self._name, self._meshes = api, name, meshes
        self._selector = f"{JOB_LABEL}={name}"

    def create(
        self,
        token: bytes,
        jobs: Sequence[Object],
        patiently: Callable[[Callable[[], object]], object],
    ) -> None:
        secret = secret_manifest(self._name, token.decode())
        try:
            patiently(partial(self._api.create, "secrets", secret))
            for job in jobs:
                patiently(partial(self.submit, job))
        except BaseException as error:
            with contextlib.suppress(JobError, ConnectionError):
                self._delete_all(grace=1)  # Fails at once if the server is out of reach.
                self.delete()
            if isinstance(error, ConnectionError):
                raise JobError(str(error)) from None
            raise

    def token(self) -> bytes:
        return base64.b64decode(self._api.get("secrets", self._name)["data"]["token"])

    def slots(self) -> dict[str, list[Slot]]:
        if not self._meshes:
            return {}
        jobs, pods = self._find("jobs"), [Pod(pod) for pod in self._find("pods")]
        return {mesh: slots_of(mesh, count, jobs, pods) for mesh, count in self._meshes.items()}

    def submit(self, manifest: Object) -> None:
        self.give_secret_to(self._api.create("jobs", manifest))

    def give_secret_to(self, job: Object) -> None:
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
        self._api.amend("secrets", self._name, ownerReferences=[owner])

    def retire(self, pod: Pod) -> None:
        """Deletes it for good: a Job gives up an index whose pod fails with no retries left."""
        try:
            self._api.amend("pods", pod.name, annotations={FAILURE_COUNT: str(RETRIES)})
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        selectors = {"labelSelector": self._selector, "fieldSelector": f"metadata.name={pod.name}"}
        self._api.delete("pods", **selectors)

    def delete(self) -> None:
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            try:
                # A node that is lost never confirms the end of its pods, which 0 does without.
                self._delete_all(grace=1 if waited < _KUBELET_SECONDS else 0)
                if not self._find("pods"):
                    return
                problem = "its pods are still there"
            except ConnectionError as error:
                problem = str(error)
            if waited > _DELETE_SECONDS:
                raise JobError(
                    f"cannot end {self._name}: {problem}. Run `kubectl delete jobs,secrets "
                    f"-n {self._api.place.namespace} -l {self._selector}`"
                )
            time.sleep(min(0.2 + waited / 5, 2))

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
        return self._api.find(kind, labelSelector=self._selector)
