"""Calls SkyPilot's SDK for `_client.py`. Each call and each answer is one line of JSON.

It runs as a script in SkyPilot's own Python, which need not have Roost.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

_LOG_LINES = 30
_UNFINISHED = ("PENDING", "WAITING", "RUNNING")
# By name, as they come from several libraries.
_TRANSIENT_ERRORS = {
    "ApiServerAuthenticationError",
    "ApiServerConnectionError",
    "CloudUserIdentityError",
    "ClusterStatusFetchingError",
    "CommandError",
    "ConnectionError",
    "RequestException",
    "RequestInterruptedError",
    "ServerTemporarilyUnavailableError",
}


class Clusters:
    def __init__(self) -> None:
        self._sky: Any = importlib.import_module("sky")

    def identify(self, name: str) -> str | None:
        """Returns what distinguishes the cluster from a later one of its name, if it exists."""
        records = self._sky.get(self._sky.status([name], all_users=True))
        return str(records[0]["cluster_hash"]) if records else None

    def launch(self, name: str, task_file: str, folder: str) -> str:
        os.chdir(folder)  # The task's paths may be relative.
        try:
            task = self._sky.Task.from_yaml_str(Path(task_file).read_text(encoding="utf-8"))
            return str(self._sky.launch(task, cluster_name=name))
        finally:
            os.chdir("/")

    def submitted_job(self, name: str, request: str) -> int | None:
        """Returns None while the launch is under way. Raises its error if it has failed."""
        self.identify(name)  # Starts a local server that has gone, which `api_status` does not.
        statuses = [found.status for found in self._sky.api_status([request])]
        if any(status in _UNFINISHED for status in statuses):
            return None
        try:
            return int(self._sky.get(request)[0])
        except Exception as error:
            if "FAILED" in statuses:  # For good, even if its cause was a connection.
                raise RuntimeError(str(error) or repr(error)) from None
            raise

    def job_status(self, name: str, job: int) -> str:
        status = self._sky.get(self._sky.job_status(name, [job])).get(job)
        return "UNKNOWN" if status is None else str(status.value)

    def last_lines(self, name: str, job: int) -> str:
        lines = io.StringIO()
        self._sky.tail_logs(name, job, follow=False, tail=_LOG_LINES, output_stream=lines)
        return lines.getvalue()

    def set_up_ssh(self, name: str) -> None:
        """Only the command line writes the entries that make `ssh NAME-worker1` work."""
        sys.argv = ["sky", "status", name]
        try:
            importlib.import_module("sky.cli").cli()
        except SystemExit as ended:
            if ended.code:
                raise RuntimeError(f"`sky status {name}` has failed") from None

    def down(self, name: str, identity: str | None) -> None:
        if identity is not None and self.identify(name) != identity:
            return
        # `down` would miss a launch that has not made its cluster yet.
        launches = [
            found.request_id
            for found in self._sky.api_status()
            if found.cluster_name == name and found.name == "sky.launch"
        ]
        if launches:
            self._sky.get(self._sky.api_cancel(launches, silent=True))
        with contextlib.suppress(self._sky.exceptions.ClusterDoesNotExist):
            self._sky.get(self._sky.down(name))


def main() -> None:
    # SkyPilot prints, and starts processes that must not hold these two open.
    calls, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    clusters = Clusters()
    for line in calls:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(clusters, method)(*arguments)}
        except Exception as error:
            kinds = {kind.__name__ for kind in type(error).__mro__}
            answer = {
                "error": str(error) or repr(error),
                "is_transient": bool(kinds & _TRANSIENT_ERRORS),
            }
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
