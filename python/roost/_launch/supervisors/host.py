"""The supervisor of one host: it makes that ready for replicas, and reports its notice."""

from __future__ import annotations

import os
import secrets
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from roost._common.addresses import address_of_interface, is_own, join_address, numeric_host
from roost._launch.plan import Plan
from roost._launch.reports import HostReady, Notice, Unfit
from roost._launch.site import HostInfo
from roost._launch.staging.fingerprints import fingerprint
from roost._launch.staging.scratch import Scratch, mirror_in, saved_in
from roost._launch.supervisors.base import ControllerActors, Supervisor, not_uploaded
from roost._launch.supervisors.child import start_trainers_template
from roost._run.checkpoints import step_in
from roost._run.events import CheckpointTrouble
from roost._run.remote_store import RemoteStore
from roost._run.run_folder import JOURNALS, RunFolder
from roost.actor import MeshFailure, Port, endpoint
from roost.config import configure

CLEANUP_SECONDS = 8
_PREPARE_SECONDS = 600


@dataclass(frozen=True)
class _Prepared:
    result: HostReady | Unfit
    is_outdated: bool
    """Another controller has come meanwhile, so the end of the last one may explain a failure."""


class HostSupervisor(Supervisor):
    def __init__(
        self, supervisor_id: int, plan: Plan, controller: ControllerActors, reached_at: str
    ) -> None:
        super().__init__(supervisor_id, plan, controller)
        configure(cleanup_timeout=f"{CLEANUP_SECONDS}s")
        self._reached_at = reached_at
        self._scratch: Scratch | None = None
        self._has_reported_notice = False
        self._must_prepare = True
        self._result: HostReady | Unfit | None = None
        self._is_downloading = False  # That has deadlines of its own.
        self._ticks_preparing = 0

    @endpoint
    def warm_up(self) -> None:
        """Has the trainers' template started, so that a spare takes a replica within a second."""
        start_trainers_template(self._plan, self._info.gpus)

    @endpoint(explicit_response_port=True)
    def upload_journals(self, answer: Port[str]) -> None:
        """After them goes all that was written without a controller, which can take long."""

        def upload() -> None:
            try:
                answer.send(self._upload([self._info.root / self._info.journals]))
            except OSError as error:
                answer.send(str(error))

        threading.Thread(target=upload, daemon=True).start()

    @endpoint
    def upload_results(self) -> str:
        """Only once the job has finished, since it removes the copy of the script."""
        return self._upload(saved_in(self._own_scratch()), then_remove=True)

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # A trainer would meet the same, and report it.

    def __cleanup__(self, error: BaseException | None) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    @property
    def _info(self) -> HostInfo:
        assert isinstance(self._result, HostReady)
        return self._result.info

    def _upload(self, paths: Iterable[Path], then_remove: bool = False) -> str:
        store = self._info.open_store(self._plan, lambda: self._controller.files)
        keys = {str(path.relative_to(self._info.root)): path for path in paths}
        for key, path in keys.items():
            store.write(key, path)
        failures = store.flush()
        for key in keys.keys() - failures.keys() if then_remove else ():
            store.local.remove(key)
        for key, error in failures.items():
            if (step := step_in(key)) is not None:
                self._own_mesh.receive.call_one(not_uploaded(step, error))
        return "; ".join(f"{key}: {failures[key]}" for key in keys if key in failures)

    def _receive(self, message: object) -> None:
        if isinstance(message, CheckpointTrouble):
            self._report(message)
            return
        assert isinstance(message, _Prepared)
        if isinstance(message.result, Unfit) and message.is_outdated:
            self._must_prepare = True
            return
        self._result = message.result
        if isinstance(message.result, HostReady):
            self._keep_journal_on(message.result.info)
        self._report(message.result)

    def _on_attached(self) -> None:
        """The last controller may not have got the result, or its end may have caused that."""
        if isinstance(self._result, HostReady):
            self._report(self._result)
        elif self._result is not None:
            self._must_prepare = True

    def _on_notice(self) -> None:
        super()._on_notice()
        if self._own_mesh is not None:
            self._own_mesh.wake.call_one()

    def _tick(self) -> None:
        self._ticks_preparing += self._result is None and not self._is_downloading
        if self._ticks_preparing == self._plan.ticks_in(_PREPARE_SECONDS):
            self._ticks_preparing += 1
            self._report(Unfit(f"its file system has not answered for {_PREPARE_SECONDS} s"))

    def _carry_out_actions(self) -> None:
        if self._knows_of_notice() and not self._has_reported_notice:
            self._has_reported_notice = True
            self._report(Notice())
        if self._must_prepare:
            self._must_prepare, self._result, self._ticks_preparing = False, None, 0
            threading.Thread(target=self._prepare, daemon=True).start()  # Copies can take long.

    def _prepare(self) -> None:
        controller = self._controller
        result: HostReady | Unfit
        try:
            result = HostReady(self._make_info(), os.getppid())
        except (ValueError, OSError) as error:
            result = Unfit(str(error))
        self._own_mesh.receive.call_one(_Prepared(result, controller is not self._controller))

    def _make_info(self) -> HostInfo:
        plan, interface = self._plan, self._plan.settings.interface
        ip = address_of_interface(interface) if interface else numeric_host(self._reached_at)
        sees_run_folder = os.access(plan.root / plan.owner_file, os.W_OK)
        if not sees_run_folder and plan.settings.hosts_per_replica > 1:
            raise ValueError(
                f"it cannot write to {plan.root}, and a replica on several hosts needs a run "
                "folder that they share"
            )
        folder = plan.folder if sees_run_folder else mirror_in(self._own_scratch())
        if not sees_run_folder:
            folder.make_parts()
        return HostInfo(
            name=socket.gethostname(),
            root=folder.root,
            sees_run_folder=sees_run_folder,
            copies={**self._download_inputs(), plan.root: folder.root},
            ip=ip,
            listen=join_address(ip, 0) + ("" if is_own(ip) else "@tcp://*:0"),
            gpus=plan.program.find_gpus(),
            code_copy=self._copy_code(folder, sees_run_folder),
            journals=f"{JOURNALS}/{self._id}",
        )

    def _download_inputs(self) -> dict[Path, Path]:
        inputs, copies = self._plan.program.inputs_by_key(), {}
        for (key, path), wanted in zip(inputs.items(), self._plan.fingerprints, strict=True):
            if fingerprint(path) == wanted:
                copies[path] = path
                continue
            store = RemoteStore(self._own_scratch() / "downloads", lambda: self._controller.files)
            self._is_downloading = True
            try:
                copies[path] = store.read(key)
            finally:
                self._is_downloading = False
        return copies

    def _copy_code(self, folder: RunFolder, sees_run_folder: bool) -> Path | None:
        code = self._plan.program.code
        # A host that shares the run folder may share a script that has been removed since.
        if code is None or os.access(code.home if sees_run_folder else code.main, os.R_OK):
            return None
        copy = folder.from_hosts.resolve() / f"{socket.gethostname()}-{secrets.token_hex(4)}"
        code.copy_to(copy)
        return copy

    def _own_scratch(self) -> Path:
        if self._scratch is None:
            self._scratch = Scratch()
        return self._scratch.path
