"""The hosts of one launch: where they come from, and that they go back."""

from __future__ import annotations

import importlib
import shlex
import signal
import sys
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path

from roost._common.errors import InputError
from roost._common.output import say
from roost._common.tokens import read_token, user_token_file
from roost._launch.cleanup_process import CleanupProcess
from roost._launch.endings import Interrupted
from roost._launch.scheduler_thread import SchedulerThread, reach_all
from roost._run.run_folder import SCHEDULER_JOB, RunFolder
from roost._run.settings import JobSettings
from roost.actor._workers import Host
from roost.config import duration_of
from roost.job import JobError, ProcessJob
from roost.job._allocation import HostList
from roost.job._hosts import HostsJob, LaunchOptions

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

    def _list_hosts(self, read_only: bool = False) -> HostList:
        return HostList(self._hosts)

    def _create(self, client_script: str | None) -> None:
        pass

    def _kill(self) -> None:
        pass


def job_for(settings: JobSettings, folder: RunFolder) -> HostsJob | None:
    """None if the controller's own host agent will do. Nothing is launched yet."""
    job: HostsJob
    if settings.hosts:
        job = ListedHosts(settings.addresses)
    elif settings.on != "local":
        scheduler = importlib.import_module(f"roost.job.{settings.on}")
        job = scheduler.job_for(settings, settings.working_hosts + settings.spares, folder.root)
    elif settings.detach:
        job = ProcessJob()
    else:
        return None
    attach = (sys.executable, "-m", "roost", "attach", "--if-needed", str(folder.root))
    job._launch_options = LaunchOptions(once=True, on_requeue=attach if settings.detach else ())
    return job


class Allocation:
    """A scheduler's job, from its submission to its end."""

    def __init__(self, job: HostsJob, settings: JobSettings, folder: RunFolder) -> None:
        self.job = job
        self._settings, self._folder = settings, folder
        self._cleanup = CleanupProcess() if settings.on != "local" and not settings.detach else None
        self.scheduler = SchedulerThread(job, self._save_job)

    def acquire(self) -> list[Host]:
        """The hosts that were reached. Raises if there are fewer than the replicas need."""
        self.job.apply()
        self._save_job()
        timeout = min(self._settings.start_timeout, duration_of("mesh_attach_config_timeout"))
        listed = self.job._await_hosts(self._check_for_stop)
        note = f"waiting up to {timeout:g} s for hosts that do not answer; `roost doctor` says why"
        reminder = threading.Timer(_QUIET_SECONDS, say, [note])
        reminder.start()
        try:
            troubles = self.job._retry_while_busy(lambda: reach_all(self.job, listed, timeout))
        finally:
            reminder.cancel()
        self._save_job()
        hosts = [host for host, trouble in troubles.items() if trouble is None]
        causes = [trouble for trouble in troubles.values() if trouble is not None]
        if len(hosts) < self._settings.working_hosts:
            others = f" ({len(causes)} hosts in all cannot be used)" if causes[1:] else ""
            raise JobError(f"{causes[0]}{others}")
        for host, trouble in troubles.items():
            if trouble is not None:
                say(f"warning: beginning with a spare less, since {trouble}")
                self.scheduler.replace(host, avoid=True)
        return hosts

    def release(self) -> None:
        self.scheduler.stop()
        try:
            self.job.kill()
        except (OSError, JobError) as error:
            say(f"warning: the hosts may still be allocated: {error}")
        if self._cleanup is not None:
            self._cleanup.cancel()

    def _check_for_stop(self) -> None:
        if self._folder.take_requests("stop"):
            raise Interrupted(signal.SIGTERM)

    def _save_job(self) -> None:
        if self._cleanup is not None:
            self._cleanup.watch(self.job)
        if self._settings.detach:
            self._folder.store.write(SCHEDULER_JOB, self.job.dumps())
