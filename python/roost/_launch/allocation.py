"""The hosts of one launch: where they come from, and that they go back."""

from __future__ import annotations

import importlib
import shlex
import signal
import sys
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path

from roost._common.options import InputError
from roost._common.output import say
from roost._common.private_files import save_pickle
from roost._common.tokens import read_token, user_token_file
from roost._launch.endings import Interrupted
from roost._launch.janitor import Janitor
from roost._launch.scheduler_thread import Scout, reach_all
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost.actor._workers import Host
from roost.config import _seconds
from roost.job import JobError, ProcessJob
from roost.job._hosts import HostsJob, Roll, Terms

_QUIET_SECONDS = 5


class ListedHosts(HostsJob):
    """Workers that the user has started, and that outlive the job."""

    def __init__(self, addresses: Sequence[str]) -> None:
        super().__init__({"hosts": len(addresses)}, None)
        self._hosts = [Host(each, each.removeprefix("tcp://")) for each in addresses]
        try:
            self._token_file: Path = user_token_file().absolute()
            self._token()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the hosts' token: {error}") from None

    def describe(self) -> str:
        names = shlex.join(host.address for host in self._hosts)
        return f"Nothing is submitted. The job attaches to {names}"

    def _spec(self) -> Hashable:
        return tuple(self._hosts)

    def _token(self) -> bytes:
        return read_token(self._token_file)

    def _roll(self) -> Roll:
        return Roll(self._hosts)

    def _create(self, client_script: str | None) -> None:
        pass

    def _kill(self) -> None:
        pass


def job_for(settings: JobSettings, folder: RunFolder) -> HostsJob | None:
    """None if the controller's own host agent will do. Nothing is launched yet."""
    job: HostsJob
    if settings.hosts:
        job = ListedHosts(settings.addresses())
    elif settings.on != "local":
        scheduler = importlib.import_module(f"roost.job.{settings.on}")
        job = scheduler.job_for(settings, settings.working_hosts + settings.spares, folder.root)
    elif settings.detach:
        job = ProcessJob()
    else:
        return None
    attach = (sys.executable, "-m", "roost", "attach", "--if-needed", str(folder.root))
    job._terms = Terms(once=True, on_requeue=attach if settings.detach else ())
    return job


def show_dry_run(settings: JobSettings) -> None:
    job = job_for(settings, RunFolder(settings.folder_name()))
    text = "Nothing is submitted. The job runs here." if job is None else job.describe()
    print(text.rstrip("\n"))


class Tenancy:
    def __init__(self, job: HostsJob, settings: JobSettings, folder: RunFolder) -> None:
        self.job = job
        self._settings, self._folder = settings, folder
        self._janitor = Janitor() if settings.on != "local" and not settings.detach else None
        self.scout = Scout(job, self._remember)

    def acquire(self) -> list[Host]:
        """The hosts that were reached. Raises if there are fewer than the replicas need."""
        self.job.apply()
        self._remember()
        patience = min(self._settings.start_timeout, _seconds("mesh_attach_config_timeout"))
        listed = self.job._await_hosts(self._heed_stop)
        note = f"waiting up to {patience:g} s for hosts that do not answer; `roost doctor` says why"
        reminder = threading.Timer(_QUIET_SECONDS, say, [note])
        reminder.start()
        try:
            troubles = self.job._patiently(lambda: reach_all(self.job, listed, patience))
        finally:
            reminder.cancel()
        self._remember()
        hosts = [host for host, trouble in troubles.items() if trouble is None]
        causes = [trouble for trouble in troubles.values() if trouble is not None]
        if len(hosts) < self._settings.working_hosts:
            others = f" ({len(causes)} hosts in all cannot be used)" if causes[1:] else ""
            raise JobError(f"{causes[0]}{others}")
        for host, trouble in troubles.items():
            if trouble is not None:
                say(f"warning: beginning with a spare less, since {trouble}")
                self.scout.replace(host, avoid=True)
        return hosts

    def release(self) -> None:
        self.scout.stop()
        try:
            self.job.kill()
        except (OSError, JobError) as error:
            say(f"warning: the hosts may still be allocated: {error}")
        if self._janitor is not None:
            self._janitor.dismiss()

    def _heed_stop(self) -> None:
        if self._folder.take_requests("stop"):
            raise Interrupted(signal.SIGTERM, None)

    def _remember(self) -> None:
        if self._janitor is not None:
            self._janitor.watch(self.job)
        if self._settings.detach:
            save_pickle(self._folder.job_file, self.job)
