"""Runs a stage's commands within its time, and leaves no process of theirs behind."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from report import FAILED, PASSED, Result

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 10
MOST_CHARACTERS = 30_000


@dataclass
class Done:
    status: int | None
    """None if it ran out of time."""
    stdout: str
    stderr: str
    seconds: float

    def result(self, name, markdown=""):
        output = self.stdout + self.stderr
        if len(output) > MOST_CHARACTERS:  # A traceback may be at either end.
            half = MOST_CHARACTERS // 2
            output = f"{output[:half]}\n[...; log.txt has the rest]\n{output[-half:]}"
        ending = "It ran out of time." if self.status is None else f"Its status is {self.status}."
        if self.status == 0:
            return Result(name, PASSED, self.seconds, markdown=markdown)
        return Result(name, FAILED, self.seconds, f"{output}\n{ending}", markdown)


class Commands:
    def __init__(self, folder, env, log):
        self.env, self._folder, self._log = env, folder, log
        self.deadline = 0.0
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans would keep the GPU's memory.

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic() - GRACE_SECONDS

    def run(self, *command, seconds=None, **variables):
        words, began = list(map(str, command)), time.monotonic()
        if (left := self.seconds_left) <= 0:
            return Done(None, "", "It was not started, since the stage's time was over.", 0)
        with contextlib.ExitStack() as stack:
            out, err = (
                stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in "12"
            )
            try:
                process = subprocess.Popen(
                    words,
                    cwd=self._folder,
                    env=self.env | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                )
            except OSError as error:
                return Done(127, "", f"{words[0]} does not start: {error.strerror}", 0)
            try:
                status = _wait(process, min(left, seconds or left))
            finally:
                _end_descendants()
            out.seek(0)
            err.seek(0)
            done = Done(status, out.read(), err.read(), time.monotonic() - began)
        with self._log.open("a") as log:
            log.write(f"$ {shlex.join(words)}\n{done.stdout}{done.stderr}[status {status}]\n\n")
        return done


def _wait(process, seconds):
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    process.send_signal(signal.SIGINT)  # Python then says where it was.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS / 2)
    return None


def _end_descendants():
    """Each one's children become this process's own."""
    deadline = time.monotonic() + GRACE_SECONDS / 2
    while (children := list(_children())) and time.monotonic() < deadline:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.02)


def _children():
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)
