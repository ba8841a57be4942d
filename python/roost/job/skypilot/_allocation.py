"""A SkyPilot cluster that has been launched. SkyPilot can replace all of its nodes, but not one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import shutil
import time
from pathlib import Path

from roost._common.private_files import save_private
from roost._common.tokens import read_token
from roost.job._allocation import Allocation, Listing, only_instance
from roost.job._errors import JobError
from roost.job.skypilot._client import call_sdk, without_colours
from roost.job.skypilot._tunnels import Tunnels, close_tunnels, tunnels_of

_TRANSFER_SECONDS = 1800  # To upload the mounts to SkyPilot's server, or to tear down.
_STARTING = {"INIT": "submitted", "PENDING": "queued", "SETTING_UP": "running its setup"}


@dataclasses.dataclass
class _Launch:
    """What is known of one `sky.launch`. It is kept in a file, for all copies of the job."""

    request: str
    job: int | None = None
    cluster_identity: str | None = None
    status: str = ""
    ending: str | None = None


@dataclasses.dataclass
class SkyPilotAllocation(Allocation):
    name: str
    size: int
    folder: Path
    """It has the token, the task and the state of the launch."""
    working_folder: Path
    """The task's relative paths begin here."""
    is_named_by_user: bool
    may_use_spot: bool

    def __post_init__(self) -> None:
        super().__init__()

    def launch(self) -> None:
        paths = str(self.folder / "task.yaml"), str(self.working_folder)
        try:
            request = call_sdk("launch", self.name, *paths, seconds=_TRANSFER_SECONDS)
        except ConnectionError as error:
            raise JobError(str(error)) from None
        self._save(_Launch(request))

    def token(self) -> bytes:
        return read_token(self.folder / "token")

    def list_hosts(self) -> Listing:
        if (launch := self._load()) is None:
            raise JobError(f"the job has been killed, or {self.folder} is gone")
        # A host that answers proves more than SkyPilot knows, and costs no call to the cloud.
        if launch.status != "RUNNING" or not self._tunnels(launch).lead_to_a_host(within=2):
            self._refresh(launch)
        if launch.ending is not None:
            close_tunnels(launch.request)
            raise JobError(launch.ending)
        if launch.status == "RUNNING":
            hosts, reason = self._tunnels(launch).hosts(), self._tunnels(launch).error()
            return Listing([only_instance(*each) for each in enumerate(hosts)], reason)
        time.sleep(0.5)  # This takes minutes, and each poll may ask the cloud.
        if launch.job is None:
            reason = f"SkyPilot is provisioning; see `sky api logs {launch.request}`"
        else:
            reason = f"the task is {_STARTING[launch.status]}; see `sky logs {self.name}`"
        return Listing([only_instance(slot, None) for slot in range(self.size)], reason)

    def restart(self) -> bool:
        """Only spot nodes are taken away. Others get a notice because somebody wants them gone."""
        if (launch := self._load()) is None or not self.may_use_spot:
            return False
        with contextlib.suppress(ConnectionError):
            self._refresh(launch)
        if launch.status == "CANCELLED":
            return False
        self._tear_down(launch)
        self.launch()
        return True

    def release(self) -> None:
        # Once a copy of the job has killed it, a name of the user's may be another cluster's.
        if not self.is_named_by_user or self.folder.exists():
            self._tear_down(self._load())
        shutil.rmtree(self.folder, ignore_errors=True)

    def _save(self, launch: _Launch) -> None:
        save_private(self.folder / "launch.json", json.dumps(vars(launch)).encode())

    def _load(self) -> _Launch | None:
        with contextlib.suppress(FileNotFoundError):
            return _Launch(**json.loads((self.folder / "launch.json").read_bytes()))
        return None

    def _tunnels(self, launch: _Launch) -> Tunnels:
        return tunnels_of(launch.request, self.name, self.size)

    def _refresh(self, launch: _Launch) -> None:
        if launch.ending is not None:
            return
        name, known = self.name, copy.copy(launch)
        try:
            if launch.job is None:
                if (job := call_sdk("submitted_job", name, launch.request)) is None:
                    return
                launch.job, launch.cluster_identity = job, call_sdk("identify", name)
                call_sdk("set_up_ssh", name)
            elif call_sdk("identify", name) != launch.cluster_identity:
                raise JobError(f"the cluster {name} is gone")
            launch.status = call_sdk("job_status", name, launch.job)
            if launch.status not in (*_STARTING, "RUNNING"):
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
        parts = [f"SkyPilot's job on {self.name} has ended as {launch.status}."]
        with contextlib.suppress(JobError, ConnectionError):
            parts.append(without_colours(call_sdk("last_lines", self.name, launch.job)))
        if had_run:
            parts.append(self._tunnels(launch).error())
        return "\n".join(filter(None, parts))

    def _tear_down(self, launch: _Launch | None) -> None:
        name = self.name
        try:
            call_sdk("down", name, launch and launch.cluster_identity, seconds=_TRANSFER_SECONDS)
        except (JobError, ConnectionError) as error:
            raise JobError(f"{name} may still be up, so run `sky down {name}`. {error}") from None
        finally:
            if launch is not None:
                close_tunnels(launch.request)
