"""Runs Roost as a user would, and waits for what it does."""

import collections
import contextlib
import io
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
BUILD = Path(os.environ.get("ROOST_TEST_BUILD", REPOSITORY / "build/dev"))
PATIENCE = 120  # Only a failing test waits this long.


def python_path_for(test_file):
    """Lets a process that starts afresh import the actors of that file."""
    return f"{Path(test_file).parent}:{Path(__file__).parent}"


def wait_for(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while True:
        # A process may end between being listed and being looked at.
        with contextlib.suppress(psutil.NoSuchProcess):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


@contextlib.contextmanager
def printing(*texts, to="stderr"):
    """Ends once they are printed. Polling `capsys` would lose what a thread prints meanwhile."""
    redirect = {"stdout": contextlib.redirect_stdout, "stderr": contextlib.redirect_stderr}[to]
    with redirect(io.StringIO()) as said:
        yield
        wait_for(lambda: all(text in said.getvalue() for text in texts), f"{texts} to be printed")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port(host="127.0.0.1"):
    """For a minute the kernel gives it only to one who asks by number, with SO_REUSEADDR."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        port = server.getsockname()[1]
        with socket.create_connection((host, port)):
            server.accept()[0].close()  # The end that closes first stays in TIME_WAIT.
    return port


def kill_at_once(pids):
    """They are stopped first, so that none outlives another for long enough to act on it."""
    pids = list(pids)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):  # The kernel ends some with their parent.
                os.kill(pid, number)


def end_process_of(replica):
    """As far as its checkpoints are concerned."""
    if (checkpointer := replica._loop._loader._checkpointer) is not None:
        try:
            checkpointer.finish()
        finally:
            checkpointer.release()


class Command:
    """A Python process, and all that descend from it: they inherit a mark in the environment."""

    patience = PATIENCE

    def __init__(self, folder, *arguments, env=None, **options):
        self._mark = secrets.token_hex(8)
        self._stdout = folder / f"{self._mark}.out"
        self._stderr = folder / f"{self._mark}.err"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env={**os.environ, "HF_HUB_OFFLINE": "1", **(env or {}), "TEST_MARK": self._mark},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **options},
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        """Without what torch says on a machine that has no name server."""
        return re.sub(r".*\[c10d\] The hostname of the client .*\n", "", self._stderr.read_text())

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def finish(self, status=0):
        actual = self.process.wait(self.patience * 2)
        assert actual == status, f"{self.stdout}\n{self.stderr}"
        assert not self.processes()
        return self

    def kill(self):
        def none_was_left():  # One may have been started since the last look.
            pids = [process.pid for process in self.processes()]
            kill_at_once(pids)
            return not pids

        wait_for(none_was_left, "its processes to end")
        self.process.kill()  # In the middle of an exec it shows no mark.
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class FollowedLog:
    """A test looks a hundred times a second, so only what is new is read."""

    def __init__(self, path):
        self._path, self._offset, self._last = path, 0, b""
        self._by_name = collections.defaultdict(list)

    def read(self):
        """The events by their names, and all of them under None."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as log:
            log.seek(self._offset - len(self._last))
            if log.read(len(self._last)) != self._last:  # It has been written anew.
                self.__init__(self._path)
                log.seek(0)
            for line in log.read().split(b"\n")[:-1]:
                self._offset, self._last = self._offset + len(line) + 1, line + b"\n"
                if line.endswith(b"}"):
                    self._by_name[None].append(event := json.loads(line))
                    self._by_name[event["event"]].append(event)
        return self._by_name


class Job(Command):
    """`roost train` or `roost run`, with its run folder."""

    def __init__(self, folder, command, *arguments, out="run", **options):
        self.out = folder / out
        self._log = FollowedLog(self.out / "events.jsonl")
        super().__init__(folder, "-m", "roost", command, "--out", self.out, *arguments, **options)

    def events(self, name=None, **fields):
        found = self._log.read()[name]
        return [event for event in found if fields.items() <= event.items()]

    def history(self):
        """The steps that no resume has undone, each with the shares that it queued again."""
        steps, repeated = [], []
        for event in self.events():
            if event["event"] == "resumed":
                del steps[event["step"] :]
            elif event["event"] == "partly_repeated":
                repeated = event["shares"]
            elif event["event"] == "step":
                steps[event["step"] - 1 :] = [{**event, "repeated": repeated}]
                repeated = []
        return steps

    def wait_for(self, condition, what):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the job ended before {what}:\n{self.stdout}{self.stderr}"
            return result

        return wait_for(check, what, self.patience)

    def wait_until_whole(self, replicas):
        """Until a step that is logged from now on has the work of all replicas."""
        # A step under way at a fault may still count the work of the one that has just died.
        after = len(self.events("step")) + 2
        self.wait_for(
            lambda: any(len(step["replicas"]) == replicas for step in self.events("step")[after:]),
            "all replicas took part",
        )

    def pid(self, role="trainer", **fields):
        return self.events("proc_started", role=role, **fields)[-1]["pid"]

    def assert_every_share_once(self, shares, still_queued=0, queued_within=1):
        """Up to `still_queued` may be missing, if none is older than those of the last steps."""
        steps = self.history()
        assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
        trained = collections.Counter(n for step in steps for n in step["shares"])
        trained.subtract(n for step in steps for n in step["repeated"])
        started = self.events("run_started")[0]
        if started["batch"] != "elastic" and started["sync"] in (None, "step"):
            assert [n for step in steps for n in step["shares"]] == list(range(len(steps) * shares))
        assert set(trained.values()) <= {0, 1}
        missing = [n for n in range(max(trained) + 1) if not trained[n]]
        assert len(missing) <= still_queued
        if missing:
            assert missing[0] >= min(n for step in steps[-queued_within:] for n in step["shares"])
