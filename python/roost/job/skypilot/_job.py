"""Describes a SkyPilot cluster as a task, and launches it."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import secrets
import shutil
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from roost._common.options import user_path
from roost._common.private_files import save_private
from roost._common.tokens import write_token
from roost._run.host_settings import HostSettings
from roost.job._errors import JobError
from roost.job._hosts import HostsJob
from roost.job._yaml import as_yaml
from roost.job.skypilot import _task as tasks
from roost.job.skypilot._allocation import SkyPilotAllocation
from roost.job.skypilot._client import call_sdk, sky_python
from roost.job.skypilot._wheel import wheel_name, write_wheel

_CLUSTER_NAME = re.compile(r"[a-zA-Z]([-_.a-zA-Z0-9]{0,98}[a-zA-Z0-9])?")
_IDLE_MINUTES = 10


class SkyPilotJob(HostsJob):
    """A new SkyPilot cluster, with a host on each node.

    Args:
        meshes: how many nodes each mesh gets.
        resources: those of one node, as a `sky.Resources` or as in a task file.
        cluster_name: one that is not in use. By default it is made up.
        monarch_port: where the hosts listen, on their internal addresses.
        idle_minutes_to_autostop: hosts end after so long without a controller, and the cluster
            stops after as long again. 10 by default.
        down_on_autostop: whether the cluster is then removed, or stopped with its disks kept.
        python_exe: the nodes' Python.
        setup_commands: must install Roost, from its source or a wheel. By default this
            installation is shipped.
        workdir: a folder that is copied to the nodes, and in which the procs run.
        file_mounts: the source for each path on the nodes.
        start_timeout: the seconds that provisioning and setup may take.

    Attributes:
        cluster_name: the name by which `sky` knows the cluster.
    """

    _poll_seconds = 2.0

    def __init__(
        self,
        meshes: Mapping[str, int],
        resources: Any = None,
        cluster_name: str | None = None,
        monarch_port: int = 22222,
        idle_minutes_to_autostop: int | None = None,
        down_on_autostop: bool = True,
        python_exe: str = "python",
        setup_commands: str | None = None,
        workdir: str | os.PathLike[str] | None = None,
        file_mounts: Mapping[str, Any] | None = None,
        *,
        start_timeout: float | None = 3600,
    ) -> None:
        super().__init__(meshes, start_timeout)
        if cluster_name is not None and not _CLUSTER_NAME.fullmatch(cluster_name):
            raise ValueError(
                f"{cluster_name!r} cannot name a cluster: begin with a letter, end with a letter "
                "or digit, and have only those, '-', '_' and '.' between them"
            )
        if type(monarch_port) is not int or not 0 < monarch_port < 1 << 16:
            raise ValueError(f"{monarch_port!r} is not a port")
        idle = _IDLE_MINUTES if idle_minutes_to_autostop is None else idle_minutes_to_autostop
        if type(idle) is not int or idle < 1:
            raise ValueError(f"idle_minutes_to_autostop must be 1 or more, not {idle!r}")

        self._given: tasks.Task = {"resources": _as_in_a_task_file(resources)}
        if idle_minutes_to_autostop is not None:
            self._given["resources"].pop("autostop", None)
        if setup_commands is not None:
            self._given["setup"] = setup_commands
        if workdir is not None:
            self._given["workdir"] = os.fspath(workdir)
        self._given["file_mounts"] = {
            target: os.fspath(source) if isinstance(source, os.PathLike) else source
            for target, source in (file_mounts or {}).items()
        }
        self._autostop = {"idle_minutes": idle, "down": bool(down_on_autostop)}
        self._ships_roost = setup_commands is None
        self._ends_when_unattended = True
        self._python, self._port = os.fspath(python_exe), monarch_port
        self._working_folder = Path.cwd()
        self._given_name = cluster_name
        unique = f"roost-{secrets.token_hex(4)}"
        self.cluster_name = cluster_name or unique
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        self._folder = Path(state, "roost/skypilot", unique).absolute()

    def describe(self) -> str:
        """Returns the task as YAML, without the values of its secrets."""
        return as_yaml(tasks.without_secrets(self._task()))

    def _spec(self) -> Hashable:
        settings = (self._given_name, self._python, self._port, self._working_folder)
        return (*settings, repr((tasks.without_secrets(self._given), self._autostop)))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_given": tasks.without_secrets(self._given)}

    def _task(self) -> tasks.Task:
        name, task = self.cluster_name, {"name": "roost", **copy.deepcopy(self._given)}
        autostop = task.setdefault("resources", {}).setdefault("autostop", dict(self._autostop))
        task["num_nodes"] = self._size
        shipped = ["token", wheel_name()] if self._ships_roost else ["token"]
        task.setdefault("file_mounts", {}).update(
            {f"{tasks.node_folder(name)}/{file}": str(self._folder / file) for file in shipped}
        )
        if self._ships_roost:
            task["setup"] = tasks.setup_script(name, self._python, task.pop("setup", ""))
        # SkyPilot counts a cluster as busy for as long as its hosts run.
        watches = self._ends_when_unattended and autostop is not False
        task["run"] = tasks.run_script(
            name,
            None if self._ships_roost else self._python,
            self._host_command("python")[1:],
            self._port,
            self._autostop["idle_minutes"] if watches else None,
        )
        return task

    def _create(self, client_script: str | None) -> None:
        sky_python()
        if shutil.which("ssh") is None:
            raise JobError("ssh is missing, and the hosts are reached through it; install OpenSSH")
        name, is_named = self.cluster_name, self._given_name is not None
        text = as_yaml(tasks.with_values_from_environment(self._task()))
        try:
            # It would be torn down with the job.
            if is_named and call_sdk("identify", name) is not None:
                raise JobError(f"a cluster named {name} exists; use another name, or `sky down` it")
        except ConnectionError as error:
            raise JobError(str(error)) from None
        may_use_spot = _may_use_spot(self._given.get("resources", {}))
        self._allocation = SkyPilotAllocation(
            name, self._size, self._folder, self._working_folder, is_named, may_use_spot
        )
        self._folder.mkdir(mode=0o700, parents=True)
        try:
            write_token(self._folder / "token")
            if self._ships_roost:
                write_wheel(self._folder)
            save_private(self._folder / "task.yaml", text.encode())
            self._allocation.launch()
        except BaseException:
            with contextlib.suppress(JobError):
                self._allocation.release()
            shutil.rmtree(self._folder, ignore_errors=True)
            raise


def _as_in_a_task_file(resources: Any) -> dict[str, Any]:
    if hasattr(resources, "to_yaml_config"):
        resources = resources.to_yaml_config()
    if not isinstance(resources, Mapping | None):
        raise TypeError(f"resources takes a sky.Resources or a dict, not {resources!r}")
    return copy.deepcopy(dict(resources or {}))


def _may_use_spot(resources: Mapping[str, Any]) -> bool:
    choices = [resources, *resources.get("any_of", ()), *resources.get("ordered", ())]
    return any(choice.get("use_spot") for choice in choices)


def job_for(where: HostSettings, hosts: int, folder: Path) -> HostsJob:
    """Makes the job for `--on skypilot`."""
    job = SkyPilotJob({"hosts": hosts}, start_timeout=where.start_timeout)
    if where.sky_task is not None:
        job._given = tasks.read_task(user_path(where.sky_task))
    job._ends_when_unattended = False  # A detached job has no controller, and is not idle.
    return job
