"""Pods and namespaces in the cluster that kubernetes.sh makes."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from roost.job.kubernetes import KubernetesJob
from support import PATIENCE, REPOSITORY

IMAGE = "localhost/bare:1"


def require_the_rig():
    """So that no test ever touches a real cluster."""
    if socket.gethostname() != "node1" or "roost-k8s" not in os.environ.get("KUBECONFIG", ""):
        pytest.fail("run this under tests/cluster/kubernetes.sh")


def template(**container):
    """A pod that runs this machine's Python, as a user that is not root."""
    folders = sorted({"/usr", sys.base_prefix, sys.prefix, str(REPOSITORY)})
    mounts = [
        {"name": f"v{n}", "mountPath": folder, "readOnly": True} for n, folder in enumerate(folders)
    ]
    volumes = [{"name": f"v{n}", "hostPath": {"path": folder}} for n, folder in enumerate(folders)]
    main = {"name": "main", "image": IMAGE, "command": [sys.executable], "volumeMounts": mounts}
    return {"spec": {"containers": [{**main, **container}], "volumes": volumes}}


def mount(pod, volume, path):
    pod["spec"]["volumes"].append({"name": "extra", **volume})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "extra", "mountPath": path})
    return pod


class Namespace:
    """A fresh one, as its administrator sees it. `kubeconfig` is for the controller's role."""

    def __init__(self, folder, prefix="test"):
        self.name = f"{prefix}-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("create", "-f", REPOSITORY / "deploy/rbac.yaml")
        config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"]["token"] = self.kubectl("create", "token", "roost-controller")
        config["contexts"][0]["context"]["namespace"] = self.name
        self.kubeconfig = folder / f"{self.name}.json"
        self.kubeconfig.write_text(json.dumps(config))
        self.env = {"KUBECONFIG": str(self.kubeconfig)}

    def kubectl(self, *arguments, text=None):
        command = ["kubectl", "--namespace", self.name, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def create(self, kind, name, labels=None, **fields):
        metadata = {"name": name, "labels": labels}
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
        self.kubectl("create", "-f", "-", text=json.dumps(manifest))

    def get(self, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *arguments))["items"]

    def leftovers(self):
        return self.kubectl("get", "jobs,pods,secrets", "-o", "name", "-l", "roost/job").split()

    def job(self, count=1, timeout=PATIENCE, **mesh):
        job = KubernetesJob(timeout=timeout, kubeconfig=self.kubeconfig)
        job.add_mesh("hosts", count, **(mesh or {"pod_template": template()}))
        return job

    def signal_host(self, pod, name):
        """The container's first process has the host as its first child."""
        script = f"read host _ </proc/1/task/1/children; kill -{name} $host"
        with contextlib.suppress(AssertionError):  # The container may end before the shell does.
            self.kubectl("exec", pod, "-c", "main", "--", "/box/busybox", "sh", "-c", script)
