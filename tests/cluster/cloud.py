"""Stands in for SkyPilot's server and a cloud: it runs a task's scripts on `machines`.

Each node has a home folder of its own and an ssh server, and the controller reaches only that.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Client, Listener
from pathlib import Path

from support import wait_for


class SkyError(Exception):
    """The name of a class in `sky.exceptions`, and its message."""


class Cluster:
    def __init__(self, cloud, order):
        self.order, self.name, self.hash = order, order["name"], uuid.uuid4().hex
        self.nodes = cloud.network.machines[: order["nodes"]]
        self.status = "SETTING_UP"
        self._cloud, self._home = cloud, cloud.home
        self.log = cloud.folder / f"{self.hash}.log"
        self.log.touch()
        self.scripts = {}
        for node in self.nodes:
            self._boot(node)
        self._driver = threading.Thread(target=self._drive)
        self._driver.start()

    def _boot(self, node):
        node.hide(self._home)
        node.run("chmod", "700", self._home)
        for name in (".ssh", "sky_workdir"):
            node.path(self._home / name).mkdir()
        shutil.copy(self._cloud.folder / "key.pub", node.path(self._home / ".ssh/authorized_keys"))
        self._cloud.prepare(node)
        for target, source in self.order["mounts"].items():
            copy = node.path(self._home / target.removeprefix("~/"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if Path(source).is_dir():
                shutil.copytree(source, copy, dirs_exist_ok=True)
            else:
                shutil.copy(source, copy)
        node.run("dropbear", "-r", self._cloud.folder / "host-key", "-P", self._home / "pid")
        wait_for(lambda: node.listens(22))

    def _drive(self):
        if self.order["setup"] and not self._on_all_nodes("setup", "-i"):
            self.status = "FAILED_SETUP"
            return
        self.status = "RUNNING"
        succeeded = self._on_all_nodes("run")
        if self.status == "RUNNING":
            self.status = "SUCCEEDED" if succeeded else "FAILED"

    def _on_all_nodes(self, stage, *flags):
        """As in SkyPilot, the first failure ends the others."""
        script = self._cloud.folder / f"{stage}.sh"
        script.write_text(self.order[stage])
        for rank, node in enumerate(self.nodes):
            variables = {
                "HOME": str(self._home),
                "PATH": os.defpath,
                "PIP_NO_INDEX": "1",
                "SKYPILOT_NODE_RANK": str(rank),
                "SKYPILOT_NUM_NODES": str(len(self.nodes)),
                "SKYPILOT_NODE_IPS": "\n".join(each.ipv4 for each in self.nodes),
            }
            with self.log.open("ab") as log:
                self.scripts[node] = subprocess.Popen(
                    ["bash", *flags, script],
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    preexec_fn=node.enter,
                    start_new_session=True,
                )
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            for ended in as_completed([pool.submit(each.wait) for each in self.scripts.values()]):
                if ended.result() != 0:
                    for node in self.nodes:
                        self.signal(node, signal.SIGKILL)
                    return False
        return True

    def signal(self, node, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.scripts[node].pid, number)

    def end(self):
        while self._driver.is_alive():
            for node in self.nodes:
                node.kill_processes()
            self._driver.join(0.05)
        for node in self.nodes:
            node.kill_processes()
            node.run("umount", "--lazy", self._home)


class Cloud:
    def __init__(self, network, folder, home):
        self.network, self.folder, self.home = network, folder, home
        self.socket = str(folder / "socket")
        self.reset()
        network.controller.run("ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / "key")
        network.controller.run("dropbearkey", "-t", "ed25519", "-f", folder / "host-key")
        for node in network.machines:
            network.firewall(node, 22, source=network.controller)
        self._listener = Listener(self.socket)
        self._server = threading.Thread(target=self._serve)
        self._server.start()

    def reset(self):
        if getattr(self, "cluster", None):
            self.cluster.end()
        self.cluster, self.orders, self.launches = None, [], {}
        self.launch_status = "SUCCEEDED"
        self.answers = True
        self.prepare = lambda node: None

    def close(self):
        self.reset()
        with Client(self.socket) as connection:
            connection.send((None, ()))
        self._server.join()
        self._listener.close()

    def _serve(self):
        while True:
            with self._listener.accept() as connection:
                method, arguments = connection.recv()
                if method is None:
                    return
                try:
                    if not self.answers:
                        raise SkyError("ApiServerConnectionError", "http://server")
                    connection.send((None, getattr(self, f"_{method}")(*arguments)))
                except SkyError as error:
                    connection.send(error.args)

    def _named(self, name):
        if self.cluster is None or self.cluster.name != name:
            raise SkyError("ClusterDoesNotExist", f"Cluster {name!r} does not exist.")
        return self.cluster

    def _launch(self, order):
        assert self.cluster is None
        request, status = uuid.uuid4().hex, self.launch_status
        self.orders.append(order)
        self.launches[request] = {
            "request_id": request,
            "cluster_name": order["name"],
            "status": status,
        }
        if status != "RUNNING":
            self.cluster = Cluster(self, order)
        return request

    def _launched(self, request):
        if self.launches[request]["status"] == "FAILED":
            raise SkyError("ResourcesUnavailableError", "\x1b[31mno H100 is left\x1b[0m")
        assert self.launches[request]["status"] == "SUCCEEDED", "this would block"
        return 1, None

    def _requests(self, requests):
        if requests is None:
            return [each for each in self.launches.values() if each["status"] == "RUNNING"]
        return [self.launches[request] for request in requests]

    def _cancel_requests(self, requests):
        for request in requests:
            self.launches[request]["status"] = "CANCELLED"

    def _status(self, names):
        if (cluster := self.cluster) is None or cluster.name not in names:
            return []
        addresses, key = [node.ipv4 for node in cluster.nodes], (self.folder / "key").read_text()
        return [{"name": cluster.name, "hash": cluster.hash, "addresses": addresses, "key": key}]

    def _job_status(self, name):
        return self._named(name).status

    def _logs(self, name):
        return self._named(name).log.read_text()

    def _down(self, name):
        self._named(name).end()
        self.cluster = None
