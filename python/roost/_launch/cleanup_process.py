"""A process that kills a scheduler's job if the controller dies without having done so."""

from __future__ import annotations

import contextlib
import pickle
import signal
import subprocess
import sys

from roost.job import JobTrait, job_loads


class CleanupProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, start_new_session=True
        )

    def watch(self, job: JobTrait | None) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # The hosts end with their controller in any case.
            pickle.dump(None if job is None else job.dumps(), self._process.stdin)
            self._process.stdin.flush()

    def cancel(self) -> None:
        self._process.kill()
        self._process.communicate()


def _main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job = None
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            job = pickle.load(sys.stdin.buffer)
    if job is not None:
        job_loads(job).kill()


if __name__ == "__main__":
    _main()
