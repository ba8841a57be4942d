"""Describes a job on Kubernetes, and launches it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
from collections.abc import Hashable, Mapping
from pathlib import Path

from roost._common.addresses import HOST_PORT
from roost._common.options import InputError
from roost._run.host_settings import HostSettings
from roost.job._hosts import HostsJob
from roost.job._yaml import as_yaml
from roost.job.kubernetes._allocation import KubernetesAllocation, Mesh
from roost.job.kubernetes._api import Api, Object, Place
from roost.job.kubernetes._manifests import OwnPods, job_manifest, secret_manifest
from roost.job.kubernetes._pods import FoundPods
from roost.job.kubernetes._templates import ImageSpec, template_from_flags, template_of


class KubernetesJob(HostsJob):
    """Pods in one namespace, in the meshes that `add_mesh` describes.

    Args:
        namespace: by default that of the kubeconfig's context, or of the pod that this runs in.
        timeout: how many seconds the pods may take to start. By default there is no limit.
        kubeconfig: by default `$KUBECONFIG`, `~/.kube/config`, or else this pod's service account.
        attach_to: has no effect, since no host has to reach the controller.
    """

    def __init__(
        self,
        namespace: str | None = None,
        timeout: float | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        attach_to: str | None = None,
    ) -> None:
        super().__init__({}, timeout)
        if namespace is not None and not re.fullmatch(r"(?!-)[-a-z0-9]{1,63}(?<!-)", namespace):
            raise ValueError(f"a namespace has lowercase letters, digits and -, not {namespace!r}")
        self._place = Place(namespace, None if kubeconfig is None else os.fspath(kubeconfig))
        self._name = "roost-JOB"
        self._pods: dict[str, OwnPods | FoundPods] = {}

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str | None = None,
        image_spec: ImageSpec | None = None,
        port: int = HOST_PORT,
        pod_template: object = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Adds a mesh, before the job is launched.

        Given an image or a template, Roost makes the pods. Otherwise it finds yours by label.

        Args:
            name: up to 30 lowercase letters and digits.
            num_replicas: the number of pods.
            label_selector: selects your own pods. By default `app.kubernetes.io/name=roost-host`.
            pod_rank_label: the label that holds their ranks. By default that of a StatefulSet.
            image_spec: the image and resources of the pods that Roost makes.
            port: where each host listens.
            pod_template: a pod, a pod template or a pod's spec, as a dict or as an object of the
                official client. Its first container is the host.
            labels: further labels for the pods that Roost makes.
            annotations: further annotations for them.
            env: further environment variables for them.
        """
        if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9]{0,29}", name):
            raise ValueError(f"a mesh's name has 1 to 30 lowercase letters and digits: {name!r}")
        if type(port) is not int or not 0 < port < 1 << 16:
            raise ValueError(f"{port!r} is not a port")
        pods: OwnPods | FoundPods
        if image_spec is None and pod_template is None:
            if labels or annotations or env:
                raise ValueError("labels, annotations and env need image_spec or pod_template")
            selector = label_selector or "app.kubernetes.io/name=roost-host"
            pods = FoundPods(port, selector, pod_rank_label or "apps.kubernetes.io/pod-index")
        elif image_spec is not None and pod_template is not None:
            raise ValueError("give either image_spec or pod_template")
        elif label_selector is not None or pod_rank_label is not None:
            raise ValueError("label_selector and pod_rank_label are for pods that you run yourself")
        elif not isinstance(image_spec, ImageSpec | None):
            raise TypeError(f"image_spec takes ImageSpec({image_spec!r})")
        else:
            template = template_of(pod_template, image_spec)
            pods = OwnPods(port, template, _texts(labels), _texts(annotations), _texts(env))
        self._add_mesh(name, num_replicas)
        self._pods[name] = pods
        self._poll_seconds = max(1.0, self._size / 100)  # Each poll lists all pods.

    def describe(self) -> str:
        """Returns the manifests as YAML, without the token."""
        manifests, comments = [], ""
        for mesh, pods in self._pods.items():
            if isinstance(pods, OwnPods):
                manifests.append(self._manifest(mesh, pods))
            else:
                count = self._meshes[mesh]
                comments += f"# {mesh}: {count} of your pods with the labels {pods.selector!r}\n"
        if manifests:
            # This is too short for a token, so no host would start if the text were applied.
            manifests.insert(0, secret_manifest(self._name, "(hidden)"))
        if self._place.namespace is not None:
            for manifest in manifests:
                manifest["metadata"]["namespace"] = self._place.namespace
        return comments + as_yaml(*manifests)

    def _manifest(self, mesh: str, pods: OwnPods) -> Object:
        return job_manifest(self._name, mesh, self._meshes[mesh], pods, self._host_command)

    def _spec(self) -> Hashable:
        api = Api(self._place)
        meshes = json.dumps([dataclasses.asdict(p) for p in self._pods.values()], sort_keys=True)
        return api.configuration.host, api.place.namespace, meshes

    def _create(self, client_script: str | None) -> None:
        api = Api(self._place)
        self._name, self._place = f"roost-{secrets.token_hex(5)}", api.place
        meshes = {}
        for mesh, pods in self._pods.items():
            source = self._manifest(mesh, pods) if isinstance(pods, OwnPods) else pods
            meshes[mesh] = Mesh(self._meshes[mesh], pods.port, source)
        self._allocation = KubernetesAllocation(api, self._name, meshes, self._launch_options.once)
        self._allocation.create(self._start_timeout)


def _texts(given: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"the name {name!r} and its value must be text")
    return dict(given or {})


def job_for(where: HostSettings, hosts: int, folder: Path) -> HostsJob:
    """Makes the job for `--on kubernetes`."""
    try:
        template = template_from_flags(where.pod_template, where.image, where.resource)
        job = KubernetesJob(where.namespace, where.start_timeout)
        job.add_mesh("hosts", hosts, pod_template=template)
    except ValueError as error:
        raise InputError(str(error)) from None
    return job
