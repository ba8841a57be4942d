"""The steward of one host: it makes that fit for replicas, and tells of its notice."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import socket
import threading
from pathlib import Path

from roost._common.addresses import address_of_interface, is_own, join_address, numeric_host
from roost._launch.plan import Plan
from roost._launch.reports import Noticed, Ready, Unfit
from roost._launch.site import Site
from roost._launch.staging.files import COPY_ERRORS, FileServer, fetch, fingerprint
from roost._launch.staging.scratch import Scratch, mirror_in, saved_in
from roost._launch.supervisors.base import Headquarters, Steward, own_host
from roost._run.run_folder import RunFolder
from roost.actor import MeshFailure, endpoint
from roost.config import configure

TIDYING_SECONDS = 8
_ANSWER_SECONDS = 300
_SURVEY_SECONDS = 600
_WARM_UP_SECONDS = 600


class HostActor(Steward, FileServer):
    def __init__(self, name: str, plan: Plan, headquarters: Headquarters, reached_at: str) -> None:
        Steward.__init__(self, name, plan, headquarters)
        FileServer.__init__(self)
        configure(cleanup_timeout=f"{TIDYING_SECONDS}s")
        self._reached_at = reached_at
        self._scratch: Scratch | None = None
        self._has_told_of_notice = False
        self._result: Ready | Unfit | None = None
        self._is_fetching = False  # That has deadlines of its own.
        self._checks_surveying = 0

    @endpoint
    def surveyed(self, result: Ready | Unfit, is_outdated: bool) -> None:
        if isinstance(result, Unfit) and is_outdated:
            self._begin()
            return
        self._result = result
        if isinstance(result, Ready):
            self._keep_journal_at(result.site)
        self._tell(result)

    @endpoint
    def warm_up(self) -> None:
        """Has the trainers' template started, so that a spare takes a replica within a second."""
        if isinstance(self._result, Ready):
            template = self._plan.trainer_template(self._result.site.gpus, slot=0)
            procs = own_host(self._plan).spawn_procs(name="warm-up", **template)
            procs.stop(timeout=_WARM_UP_SECONDS)

    @endpoint
    def list_saved(self) -> list[Path]:
        """Once the job has finished, since it removes the copy of the script."""
        return [] if self._scratch is None else saved_in(self._scratch.path)

    @endpoint
    def discard_saved(self, path: Path) -> None:
        """The run folder has it."""
        assert path.is_relative_to(mirror_in(self._own_scratch()).root)
        shutil.rmtree(path, ignore_errors=True)

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # A trainer would meet the same, and tell.

    def __cleanup__(self, error: BaseException | None) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    def _on_adopted(self) -> None:
        """The last controller may not have heard the result, or its end may have caused that."""
        if isinstance(self._result, Ready):
            self._tell(self._result)
        elif self._result is not None:
            self._begin()

    def _begin(self) -> None:
        self._result, self._checks_surveying, headquarters = None, 0, self._headquarters

        def survey() -> None:
            result: Ready | Unfit
            try:
                result = Ready(self._make_site(), os.getppid())
            except (ValueError, *COPY_ERRORS) as error:
                result = Unfit(str(error))
            self._own_mesh.surveyed.call_one(result, headquarters is not self._headquarters)

        threading.Thread(target=survey, daemon=True).start()  # Copies can take long.

    def _on_notice(self) -> None:
        super()._on_notice()
        with contextlib.suppress(AttributeError):  # Before its start; the next tick will do.
            self._own_mesh.tick.call_one()

    def _tick(self) -> None:
        if self._knows_of_notice() and not self._has_told_of_notice:
            self._has_told_of_notice = True
            self._tell(Noticed())
        self._checks_surveying += self._result is None and not self._is_fetching
        if self._checks_surveying == self._plan.checks_in(_SURVEY_SECONDS):
            self._checks_surveying += 1
            self._tell(Unfit(f"its file system has not answered for {_SURVEY_SECONDS} s"))

    def _make_site(self) -> Site:
        plan, interface = self._plan, self._plan.settings.interface
        ip = address_of_interface(interface) if interface else numeric_host(self._reached_at)
        listen = join_address(ip, 0) + ("" if is_own(ip) else "@tcp://*:0")
        folder, copies = plan.folder, {}
        assert plan.directions.mark is not None
        is_mirror = not os.access(plan.directions.mark, os.W_OK)
        if is_mirror and plan.settings.hosts_per_replica > 1:
            raise ValueError(
                f"it cannot write to {plan.folder.root}, and a replica on several hosts needs a "
                "run folder that they share"
            )
        if is_mirror:
            folder = mirror_in(self._own_scratch())
            folder.make_parts()
            copies[plan.folder.root] = folder.root
        depot = self._headquarters.depot
        for number, path in enumerate(plan.program.inputs):
            if path.is_relative_to(plan.folder.root):
                target = folder.root / path.relative_to(plan.folder.root)
            elif _fingerprint_here(path) == depot.fingerprint.call_one(path).get(_ANSWER_SECONDS):
                target = path
            else:
                target = copies[path] = self._own_scratch() / f"input-{number}" / path.name
            if target != path and not target.exists():
                self._is_fetching = True
                try:
                    fetch(depot, path, target, self._own_scratch(), deep=False)
                finally:
                    self._is_fetching = False
        gpus, code_copy = plan.program.find_gpus(), self._copy_code(folder, is_mirror)
        return Site(socket.gethostname(), folder, is_mirror, copies, ip, listen, gpus, code_copy)

    def _copy_code(self, folder: RunFolder, is_mirror: bool) -> Path | None:
        code = self._plan.program.code
        # A host that shares the run folder may share a script that has been removed since.
        if code is None or os.access(code.main if is_mirror else code.home, os.R_OK):
            return None
        copy = folder.from_hosts.resolve() / f"{socket.gethostname()}-{secrets.token_hex(4)}"
        code.copy_to(copy)
        return copy

    def _own_scratch(self) -> Path:
        if self._scratch is None:
            self._scratch = Scratch()
        return self._scratch.path


def _fingerprint_here(path: Path) -> object:
    try:
        return fingerprint(path)
    except OSError:
        return None
