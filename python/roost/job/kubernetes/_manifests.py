"""The Jobs and the Secret that are submitted."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from roost.actor._workers import GRACE_SECONDS
from roost.job.kubernetes._api import Object

JOB_LABEL, MESH_LABEL = "roost/job", "roost/mesh"
# Only a replacement has these: a Job of one pod, which takes over a rank from the mesh's own Job.
RANK_LABEL, GENERATION_LABEL = "roost/rank", "roost/generation"

RETRIES = 10  # Of each rank, by Kubernetes alone.
# An ended Job stays for this long, and the Secret with it, so that it can still be replaced.
LINGER_SECONDS = 60

_EXIT_SECONDS = 10
_SECRET_FOLDER, _TOKEN_FOLDER = "/run/roost-secret", "/run/roost"

# A Secret's files belong to root, and the image's user is not known here. To share them through
# fsGroup would also change the group of every file on the user's own volumes.
_COPY_TOKEN = f"""\
import os, shutil
os.umask(0o077)
shutil.copyfile("{_SECRET_FOLDER}/token", "{_TOKEN_FOLDER}/token")
"""
# A Job never replaces a pod that exits with 0, as a host does that has left on notice.
_RUN_HOST = """\
import os, signal, subprocess, sys
ip, noticed = os.environ["ROOST_POD_IP"], []
advertised = "[" + ip + "]" if ":" in ip else ip
host = subprocess.Popen([sys.executable, *sys.argv[1:], "--advertise", advertised])
for notice in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(notice, lambda number, _: (noticed.append(number), host.send_signal(number)))
status = host.wait()
sys.exit(128 + noticed[0] if noticed else 128 - status if status < 0 else status)
"""


@dataclass(frozen=True)
class OwnPods:
    """A mesh whose pods Roost makes."""

    port: int
    template: Object
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    env: Mapping[str, str]


def secret_manifest(job: str, token: str) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": job, "labels": {JOB_LABEL: job}},
        "immutable": True,
        "stringData": {"token": token},
    }


def job_manifest(
    job: str, mesh: str, count: int, pods: OwnPods, host_command: Callable[..., list[str]]
) -> Object:
    template = copy.deepcopy(pods.template)
    labels = {**pods.labels, JOB_LABEL: job, MESH_LABEL: mesh}
    template["metadata"]["labels"].update(labels)
    template["metadata"]["annotations"].update(pods.annotations)
    _make_host(template["spec"], pods, host_command)
    _add_token(template["spec"], job)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": f"{job}-{mesh}",
            "labels": labels,
            "annotations": dict(pods.annotations),
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            "backoffLimitPerIndex": RETRIES,
            "ttlSecondsAfterFinished": LINGER_SECONDS,
            "template": template,
        },
    }


def replacement_manifest(
    job: Object, rank: int, generation: int, avoided: Collection[str]
) -> Object:
    """Makes a Job of one pod from the manifest of a mesh's Job."""
    manifest = copy.deepcopy(job)
    manifest["metadata"]["name"] += f"-{rank}-{generation}"
    manifest["spec"].update(completions=1, parallelism=1)
    template = manifest["spec"]["template"]
    for metadata in (manifest["metadata"], template["metadata"]):
        metadata["labels"].update({RANK_LABEL: str(rank), GENERATION_LABEL: str(generation)})
    if not avoided or "nodeName" in template["spec"]:
        return manifest
    affinity = template["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    for alternative in required.setdefault("nodeSelectorTerms", [{}]):
        alternative.setdefault("matchFields", []).extend(
            {"key": "metadata.name", "operator": "NotIn", "values": [node]}
            for node in sorted(avoided)
        )
    return manifest


def _make_host(spec: Object, pods: OwnPods, host_command: Callable[..., list[str]]) -> None:
    host, *others = spec["containers"]
    # As sidecars they end with the host, and so cannot keep the pod alive.
    spec.setdefault("initContainers", []).extend(
        {**other, "restartPolicy": "Always"} for other in others
    )
    spec.update(containers=[host], restartPolicy="Never")
    spec.setdefault("automountServiceAccountToken", "serviceAccountName" in spec)
    spec.setdefault("enableServiceLinks", False)
    grace = spec.setdefault("terminationGracePeriodSeconds", int(GRACE_SECONDS) + _EXIT_SECONDS)

    _, *arguments = host_command(
        "python",
        *("--bind", f"*:{pods.port}"),
        *("--token-file", f"{_TOKEN_FOLDER}/token"),
        *("--grace", f"{max(grace - _EXIT_SECONDS, grace / 2):g}"),
    )
    host["args"] = ["-c", _RUN_HOST, *arguments]
    host.setdefault("name", "host")
    host.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    host["env"] = [
        *(each for each in host.get("env", []) if each.get("name") not in pods.env),
        # Kubernetes expands $(NAME), and reads $$ as $.
        *({"name": name, "value": value.replace("$", "$$")} for name, value in pods.env.items()),
        {"name": "ROOST_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    ]
    # With hostNetwork, this keeps two pods from asking for one node's port.
    if all(each.get("containerPort") != pods.port for each in host.setdefault("ports", [])):
        host["ports"].append({"containerPort": pods.port})
    listens = {"tcpSocket": {"port": pods.port}, "periodSeconds": 1, "failureThreshold": 600}
    host.setdefault("startupProbe", listens)

    mounts, volumes = host.setdefault("volumeMounts", []), spec.setdefault("volumes", [])
    if not spec.get("hostIPC") and all(each.get("mountPath") != "/dev/shm" for each in mounts):
        # A container's own 64 MiB are too few for NCCL and for data loaders.
        mounts.append({"name": "roost-shm", "mountPath": "/dev/shm"})
        volumes.append({"name": "roost-shm", "emptyDir": {"medium": "Memory"}})


def _add_token(spec: Object, secret: str) -> None:
    host = spec["containers"][0]
    spec["volumes"] += [
        {"name": "roost-secret", "secret": {"secretName": secret, "defaultMode": 0o444}},
        {"name": "roost-token", "emptyDir": {"medium": "Memory"}},
    ]
    alike = (
        *("image", "imagePullPolicy", "command", "workingDir", "env", "envFrom", "resources"),
        *("securityContext", "volumeMounts", "terminationMessagePolicy"),
    )
    copier = {key: copy.deepcopy(host[key]) for key in alike if key in host}
    copier["volumeMounts"] += [
        {"name": "roost-secret", "mountPath": _SECRET_FOLDER, "readOnly": True},
        {"name": "roost-token", "mountPath": _TOKEN_FOLDER},
    ]
    spec["initContainers"].append({"name": "roost-token", **copier, "args": ["-c", _COPY_TOKEN]})
    host["volumeMounts"].append(
        {"name": "roost-token", "mountPath": _TOKEN_FOLDER, "readOnly": True}
    )
