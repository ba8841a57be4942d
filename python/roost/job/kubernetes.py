"""Hosts that are pods. See docs/kubernetes.md."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import secrets
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from roost._common.addresses import HOST_PORT
from roost._common.options import InputError
from roost._common.tokens import new_token, user_token
from roost._run.host_settings import Whereabouts
from roost.actor._workers import Host
from roost.job._hosts import HostsJob, JobError, Roll
from roost.job._kubernetes_api import Api, Object, Place, Refusal, from_extra
from roost.job._kubernetes_manifests import OwnPods, job_manifest, secret_manifest
from roost.job._kubernetes_objects import Objects
from roost.job._kubernetes_pods import Slot
from roost.job._kubernetes_replacements import Replacements
from roost.job._kubernetes_roll import FoundPods, RollCall
from roost.job._kubernetes_templates import ImageSpec, template_from_flags, template_of

__all__ = ["ImageSpec", "KubernetesJob"]


class KubernetesJob(HostsJob):
    """Pods in one namespace, in the meshes that `add_mesh` describes.

    Args:
        namespace: by default that of the kubeconfig's context, or of the pod that this runs in.
        timeout: how many seconds the pods may take to start.
        kubeconfig: by default $KUBECONFIG, ~/.kube/config, or else this pod's service account.
        attach_to: has no effect, because no host has to reach the controller.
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
        self._is_awaited = False
        self._was_whole = False
        self._roll_call: RollCall | None = None
        self._replacer: Replacements | None = None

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
        """With an image or a template Roost makes the pods; otherwise it finds yours by label."""
        if self.active:
            raise RuntimeError("add all meshes before the job is launched")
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
        manifests = [self._manifest(mesh) for mesh in self._own]
        if manifests:
            # Too short for a token, so no host would serve with it if this text were applied.
            manifests.insert(0, secret_manifest(self._name, "(hidden)"))
        if self._place.namespace is not None:
            for manifest in manifests:
                manifest["metadata"]["namespace"] = self._place.namespace
        found = (
            f"# {mesh}: {self._meshes[mesh]} of your pods with the labels {pods.selector!r}\n"
            for mesh, pods in self._pods.items()
            if isinstance(pods, FoundPods)
        )
        return "".join(found) + str(from_extra("yaml").safe_dump_all(manifests, sort_keys=False))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_roll_call": None, "_replacer": None}

    @property
    def _own(self) -> dict[str, OwnPods]:
        return {mesh: pods for mesh, pods in self._pods.items() if isinstance(pods, OwnPods)}

    def _connected(self) -> RollCall:
        if self._roll_call is None:
            self._roll_call = RollCall(Api(self._place))
            self._place = self._roll_call.api.place
        return self._roll_call

    def _objects(self) -> Objects:
        counts = {mesh: self._meshes[mesh] for mesh in self._own}
        return Objects(self._connected().api, self._name, counts)

    def _replacements(self) -> Replacements:
        if self._replacer is None:
            self._replacer = Replacements(self._objects(), self._manifest)
        return self._replacer

    def _manifest(self, mesh: str) -> Object:
        count = self._meshes[mesh]
        return job_manifest(self._name, mesh, count, self._own[mesh], self._host_command)

    def _spec(self) -> Hashable:
        api = self._connected().api
        meshes = json.dumps([dataclasses.asdict(p) for p in self._pods.values()], sort_keys=True)
        return api.configuration.host, api.place.namespace, meshes

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a KubernetesJob has no batch mode; run the script in a pod")
        if not self._meshes:
            raise ValueError("the job has no mesh; call add_mesh")
        self._name, self._was_whole = f"roost-{secrets.token_hex(5)}", False
        if self._own:
            # A job has one token, and pods that the user runs have theirs already.
            token = new_token() if self._own == self._pods else user_token()
            manifests = [self._manifest(mesh) for mesh in self._own]
            self._objects().create(token, manifests, self._patiently)
        else:
            self._connected()

    def _token(self) -> bytes:
        return self._objects().token() if self._own else user_token()

    def _await_hosts(self, meanwhile: Callable[[], None] = lambda: None) -> list[Host]:
        self._connected().forget_listed()
        self._is_awaited = True
        try:
            return super()._await_hosts(meanwhile)
        finally:
            self._is_awaited = False

    def _roll(self) -> Roll:
        self._was_whole |= self._has_served
        try:
            roll = self._take_roll()
        except JobError as error:
            is_locked_out = isinstance(error, Refusal) or self._roll_call is None
            if not (is_locked_out and self._was_whole):
                raise
            raise ConnectionError(str(error)) from None  # Credentials lapse; the job lives on.
        self._was_whole |= None not in roll.hosts
        return roll

    def _take_roll(self) -> Roll:
        api = self._connected().api
        refusal = self._replacements().catch_up()
        own = self._objects().slots()
        meshes = {
            mesh: pods.slots(api, self._meshes[mesh]) if isinstance(pods, FoundPods) else own[mesh]
            for mesh, pods in self._pods.items()
        }
        ports = {mesh: pods.port for mesh, pods in self._pods.items()}
        roll = self._connected().take(meshes, ports, self._was_whole)
        if own:
            self._check_alive([slot for slots in own.values() for slot in slots], roll)
            self._replacements().retire_superseded(own)
        if self._is_awaited:
            # Under `once`, an early host gives up on the controller while others are pending.
            self._replacements().fill(own, lambda slot: slot.has_ended)
        return Roll(roll.hosts, refusal or roll.reason)

    def _check_alive(self, slots: list[Slot], roll: Roll) -> None:
        if not any(slot.job for slot in slots):
            raise JobError(f"{self._name} has ended, or was deleted")
        if (all if self._terms.once else any)(slot.has_ended for slot in slots):
            raise JobError(f"{self._name} has ended: {roll.reason}")

    def _replace(self, host: Host, *, avoid: bool) -> None:
        seat = self._connected().seats.get(host.name)
        if seat is not None and seat.mesh in self._own:
            self._replacements().replace(seat, avoid=avoid)

    def _renew(self) -> bool:
        # If the server does not answer, Kubernetes still replaces the pods that had a notice.
        with contextlib.suppress(ConnectionError):
            own = self._objects().slots()
            if own and not any(slot.job for slots in own.values() for slot in slots):
                return False
            self._replacements().fill(own, lambda slot: slot.is_vacant)
        return True

    def _kill(self) -> None:
        if self._own:
            self._objects().delete()
        if self._roll_call is not None:
            self._roll_call.close()
        self._roll_call = self._replacer = None


def _texts(given: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"the name {name!r} and its value must be text")
    return dict(given or {})


def job_for(where: Whereabouts, hosts: int, folder: Path) -> HostsJob:
    """What `--on kubernetes` means."""
    try:
        template = template_from_flags(where.pod_template, where.image, where.resource)
        job = KubernetesJob(where.namespace, where.start_timeout)
        job.add_mesh("hosts", hosts, pod_template=template)
    except ValueError as error:
        raise InputError(str(error)) from None
    return job
