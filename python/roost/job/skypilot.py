"""Hosts from any cloud that SkyPilot can launch on. See docs/skypilot.md."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from roost._common.options import user_path
from roost._common.private_files import save_private
from roost._common.tokens import read_token, write_token
from roost._run.host_settings import Whereabouts
from roost.job import _skypilot_task as tasks
from roost.job._hosts import HostsJob, JobError, Roll
from roost.job._skypilot_client import ask, plain, sky_python
from roost.job._skypilot_tunnels import Tunnels, close_tunnels, tunnels_of
from roost.job._skypilot_wheel import wheel_name, write_wheel

__all__ = ["SkyPilotJob"]

_CLUSTER_NAME = re.compile(r"[a-zA-Z]([-_.a-zA-Z0-9]{0,98}[a-zA-Z0-9])?")
_IDLE_MINUTES = 10
_TRANSFER_SECONDS = 1800  # To upload the mounts to SkyPilot's server, or to tear down.
_ON_THE_WAY = {"INIT": "submitted", "PENDING": "queued", "SETTING_UP": "running its setup"}


@dataclasses.dataclass
class _Launch:
    """What is known of one `sky.launch`. It is kept in a file, for all copies of the job."""

    request: str
    job: int | None = None
    cluster_identity: str | None = None
    status: str = ""
    ending: str | None = None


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
        return tasks.as_yaml(tasks.without_secrets(self._task()))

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
        if client_script is not None:
            raise RuntimeError("a SkyPilotJob has no batch mode")
        if not self._meshes:
            raise ValueError("the job has no mesh")
        sky_python()
        if shutil.which("ssh") is None:
            raise JobError("ssh is missing, and the hosts are reached through it; install OpenSSH")
        name = self.cluster_name
        text = tasks.as_yaml(tasks.with_values_from_environment(self._task()))
        try:
            # It would be torn down with the job.
            if self._given_name is not None and ask("identify", name) is not None:
                raise JobError(f"a cluster named {name} exists; use another name, or `sky down` it")
        except ConnectionError as error:
            raise JobError(str(error)) from None
        self._folder.mkdir(mode=0o700, parents=True)
        try:
            write_token(self._folder / "token")
            if self._ships_roost:
                write_wheel(self._folder)
            save_private(self._folder / "task.yaml", text.encode())
            self._launch()
        except BaseException:
            with contextlib.suppress(JobError):
                self._kill()
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def _launch(self) -> None:
        paths = str(self._folder / "task.yaml"), str(self._working_folder)
        try:
            request = ask("launch", self.cluster_name, *paths, seconds=_TRANSFER_SECONDS)
        except ConnectionError as error:
            raise JobError(str(error)) from None
        self._save(_Launch(request))

    def _save(self, launch: _Launch) -> None:
        save_private(self._folder / "launch.json", json.dumps(vars(launch)).encode())

    def _load(self) -> _Launch | None:
        try:
            return _Launch(**json.loads((self._folder / "launch.json").read_bytes()))
        except FileNotFoundError:
            return None

    def _token(self) -> bytes:
        return read_token(self._folder / "token")

    def _roll(self) -> Roll:
        if (launch := self._load()) is None:
            raise JobError(f"the job has been killed, or {self._folder} is gone")
        # A host that answers proves more than SkyPilot knows, and costs no call to the cloud.
        if launch.status != "RUNNING" or not self._tunnels(launch).lead_to_a_host(within=2):
            self._refresh(launch)
        if launch.ending is not None:
            close_tunnels(launch.request)
            raise JobError(launch.ending)
        if launch.status == "RUNNING":
            return Roll(self._tunnels(launch).hosts(), self._tunnels(launch).complaint())
        time.sleep(self._poll_seconds / 4)  # This takes minutes, and each look may ask the cloud.
        if launch.job is None:
            reason = f"SkyPilot is provisioning; see `sky api logs {launch.request}`"
        else:
            reason = f"the task is {_ON_THE_WAY[launch.status]}; see `sky logs {self.cluster_name}`"
        return Roll([None] * self._size, reason)

    def _tunnels(self, launch: _Launch) -> Tunnels:
        return tunnels_of(launch.request, self.cluster_name, self._size)

    def _refresh(self, launch: _Launch) -> None:
        if launch.ending is not None:
            return
        name, known = self.cluster_name, copy.copy(launch)
        try:
            if launch.job is None:
                if (job := ask("submitted_job", name, launch.request)) is None:
                    return
                launch.job, launch.cluster_identity = job, ask("identify", name)
                ask("set_up_ssh", name)
            elif ask("identify", name) != launch.cluster_identity:
                raise JobError(f"the cluster {name} is gone")
            launch.status = ask("job_status", name, launch.job)
            if launch.status not in (*_ON_THE_WAY, "RUNNING"):
                launch.ending = self._explain_end(launch, had_run=known.status == "RUNNING")
        except JobError as error:
            # With a node missing SkyPilot refuses to answer, while the other hosts carry on.
            if known.status == "RUNNING" and self._tunnels(launch).lead_to_a_host(within=5):
                return
            launch.ending = str(error)
        if launch != known:
            self._save(launch)
        # SkyPilot keeps such a cluster for debugging, and may not have set its autostop yet.
        if launch.ending is not None and (not known.status or launch.status.startswith("FAILED")):
            try:
                self._tear_down(launch)
            except JobError as error:
                launch.ending += f"\n{error}"

    def _explain_end(self, launch: _Launch, *, had_run: bool) -> str:
        parts = [f"SkyPilot's job on {self.cluster_name} has ended as {launch.status}."]
        with contextlib.suppress(JobError, ConnectionError):
            parts.append(plain(ask("last_lines", self.cluster_name, launch.job)))
        if had_run:
            parts.append(self._tunnels(launch).complaint())
        return "\n".join(filter(None, parts))

    def _renew(self) -> bool:
        """Only spot nodes are taken away. Others get a notice because somebody wants them gone."""
        launch = self._load()
        if launch is None or not _may_use_spot(self._given.get("resources", {})):
            return False
        with contextlib.suppress(ConnectionError):
            self._refresh(launch)
        if launch.status == "CANCELLED":
            return False
        self._tear_down(launch)
        self._launch()
        return True

    def _tear_down(self, launch: _Launch | None) -> None:
        name = self.cluster_name
        try:
            ask("down", name, launch and launch.cluster_identity, seconds=_TRANSFER_SECONDS)
        except (JobError, ConnectionError) as error:
            raise JobError(f"{name} may still be up, so run `sky down {name}`. {error}") from None
        finally:
            if launch is not None:
                close_tunnels(launch.request)

    def _kill(self) -> None:
        # Once a copy of the job has killed it, a name of the user's may be another cluster's.
        if self._given_name is None or self._folder.exists():
            self._tear_down(self._load())
        shutil.rmtree(self._folder, ignore_errors=True)


def _as_in_a_task_file(resources: Any) -> dict[str, Any]:
    if hasattr(resources, "to_yaml_config"):
        resources = resources.to_yaml_config()
    if not isinstance(resources, Mapping | None):
        raise TypeError(f"resources takes a sky.Resources or a dict, not {resources!r}")
    return copy.deepcopy(dict(resources or {}))


def _may_use_spot(resources: Mapping[str, Any]) -> bool:
    choices = [resources, *resources.get("any_of", ()), *resources.get("ordered", ())]
    return any(choice.get("use_spot") for choice in choices)


def job_for(where: Whereabouts, hosts: int, folder: Path) -> HostsJob:
    """For `--on skypilot`."""
    job = SkyPilotJob({"hosts": hosts}, start_timeout=where.start_timeout)
    if where.sky_task is not None:
        job._given = tasks.read_task(user_path(where.sky_task))
    job._ends_when_unattended = False  # A detached job has no controller, and is not idle.
    return job
