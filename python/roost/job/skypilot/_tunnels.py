"""Reaches a cluster's hosts through the ssh access that SkyPilot sets up, so no port is opened."""

from __future__ import annotations

import atexit
import contextlib
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from roost._common.addresses import HOST_PORT, join_address, split_address
from roost.actor._shutdown import shut_down
from roost.actor._workers import Host
from roost.job._errors import polling
from roost.job.skypilot._task import ADDRESS_PREFIX, report_script

_CONNECT_SECONDS = 30
_SSH_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={_CONNECT_SECONDS}",
    "ControlPath=none",
    "ExitOnForwardFailure=yes",
    "ForwardAgent=no",
    "LogLevel=ERROR",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ServerAliveCountMax=3",
    "ServerAliveInterval=5",
    "StreamLocalBindUnlink=yes",
)
_LONGEST_PAUSE_SECONDS = 10


class Tunnel:
    """Learns where a node's host listens, and keeps a unix socket forwarded to it."""

    def __init__(self, cluster: str, node: str, socket: Path) -> None:
        self.node = node
        self.host: Host | None = None
        """It stays while ssh is down, since that says nothing about the host."""
        self.is_open = False
        self.error = ""
        self.tried = threading.Event()
        self._cluster, self._socket = cluster, socket
        self._target: tuple[str, int] | None = None
        self._pause = 0.0
        self._ssh: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._stay_connected, name=f"ssh {node}", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._ssh is not None:
                self._ssh.kill()

    def _stay_connected(self) -> None:
        while not self._closed.wait(self._pause):
            self._pause = min(2 * self._pause + 0.25, _LONGEST_PAUSE_SECONDS)
            try:
                self._connect()
            except OSError as error:
                self.error = str(error)
            self.is_open = False
            if self._pause:
                self.tried.set()

    def _connect(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            # It ends with this process, whose death closes its input. Ctrl-C does not reach it.
            ssh = self._ssh = subprocess.Popen(
                self._command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert ssh.stdout is not None
        with ssh:
            for line in ssh.stdout:
                other, is_report, address = line.decode(errors="replace").partition(ADDRESS_PREFIX)
                if not is_report:
                    self.error = other.strip() or self.error
                elif not self._on_address(address.strip()):
                    break
            ssh.kill()

    def _on_address(self, address: str) -> bool:
        """Returns whether this ssh forwards to the right place."""
        self._pause, self.error, target = 0, "", None
        with contextlib.suppress(ValueError):
            target = split_address(address, HOST_PORT)
        if target not in (None, self._target):
            self._target = target
            return False
        self.host = target and Host(join_address(*target), self.node, f"ipc://{self._socket}")
        self.is_open = target is not None
        self.tried.set()
        return True

    def _command(self) -> list[str]:
        command = ["ssh", *(f"-o{option}" for option in _SSH_OPTIONS)]
        if self._target is not None:
            command += ["-L", f"{self._socket}:{join_address(*self._target).partition('//')[2]}"]
        return [*command, self.node, shlex.join(["bash", "-c", report_script(self._cluster)])]


class Tunnels:
    def __init__(self, cluster: str, nodes: int) -> None:
        # Not under $TMPDIR, which may be too long for a socket's name, or have a colon.
        self._folder = Path(tempfile.mkdtemp(prefix="roost-ssh-", dir="/tmp"))
        names = [cluster, *(f"{cluster}-worker{n}" for n in range(1, nodes))]
        self._each = [Tunnel(cluster, name, self._folder / str(n)) for n, name in enumerate(names)]

    def wait_until_tried(self) -> None:
        """Without this, a process that takes over a running job would count its hosts as lost."""
        deadline = time.monotonic() + 2 * _CONNECT_SECONDS
        for tunnel in self._each:
            tunnel.tried.wait(max(0, deadline - time.monotonic()))

    def hosts(self) -> list[Host | None]:
        return [tunnel.host for tunnel in self._each]

    def error(self) -> str:
        stuck = (tunnel for tunnel in self._each if tunnel.error and not tunnel.is_open)
        return next((f"`ssh {tunnel.node}` says: {tunnel.error}" for tunnel in stuck), "")

    def lead_to_a_host(self, within: float) -> bool:
        return any(each.is_open for _ in polling(within, 0.02) for each in self._each)

    def close(self) -> None:
        for tunnel in self._each:
            tunnel.close()
        shutil.rmtree(self._folder, ignore_errors=True)


# They belong to the process: a job's meshes outlive its object, and its pickle cannot hold them.
_by_launch: dict[str, Tunnels] = {}


def tunnels_of(launch: str, cluster: str, nodes: int) -> Tunnels:
    if launch not in _by_launch:
        _by_launch[launch] = Tunnels(cluster, nodes)
        _by_launch[launch].wait_until_tried()
    return _by_launch[launch]


def close_tunnels(launch: str) -> None:
    if (tunnels := _by_launch.pop(launch, None)) is not None:
        tunnels.close()


@atexit.register
def _close_all() -> None:
    if _by_launch:
        shut_down(gracefully=True)  # Its own turn at exit may come later, and needs the tunnels.
    for launch in list(_by_launch):
        close_tunnels(launch)
