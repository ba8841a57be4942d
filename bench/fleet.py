"""Four copies of replica.py, under any of the systems that are compared."""

from __future__ import annotations

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from figures import Figure
from jobs import running, wait_for, whole_lines

REPLICAS = 4
REPLICA = Path(__file__).parent / "programs/replica.py"
LIGHTHOUSE = "127.0.0.1:29510"
# A short join timeout would only make slow groups drop out and heal again and again.
TUNED = ("--quorum_tick_ms", 10, "--heartbeat_timeout_ms", 300)


class Step(NamedTuple):
    time: float
    pid: int
    shares: int
    """All that are in the weights."""


class Fleet:
    def __init__(
        self, stack: contextlib.ExitStack, system: str, python: Path, arguments: Sequence[object]
    ) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.command = (REPLICA, system, self.folder, *arguments)
        self._stack = stack
        self._has_launcher = system in ("roost", "torchrun")
        self._python = python
        self._started: dict[int, subprocess.Popen[bytes]] = {}

    def start_missing(self) -> None:
        """Stands in for a launcher."""
        for replica in () if self._has_launcher else range(REPLICAS):
            if replica not in self._started or self._started[replica].poll() is not None:
                names = {"REPLICA_GROUP_ID": replica, "TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}"}
                process = running(*self.command, program=self._python, **names)
                self._started[replica] = self._stack.enter_context(process)

    def kill(self, replica: int) -> bool:
        """False if no process has got through its imports since the last time."""
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid == self.pid(replica) and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    return True
        return False

    def steps(self, replica: int = 0) -> list[Step]:
        """Those that it has committed."""
        lines = map(str.split, whole_lines(self.folder / f"steps-{replica}"))
        return [Step(float(when), int(pid), int(shares)) for when, pid, shares in lines]

    def times(self, replica: int = 0) -> list[float]:
        return [step.time for step in self.steps(replica)]

    def pid(self, replica: int) -> int:
        return int(whole_lines(self.folder / f"pids-{replica}")[-1])

    def wait_for_steps(self, count: int, replica: int = 0) -> None:
        path = self.folder / f"steps-{replica}"
        goal = len(whole_lines(path)) + count
        wait_for(lambda: len(whole_lines(path)) >= goal)

    def usual_step(self, count: int) -> Figure:
        """Of the next steps."""
        self.wait_for_steps(count + 1)
        return Figure(b - a for a, b in itertools.pairwise(self.times()[-count - 1 :]))

    def delay_since(self, start: float, usual: float) -> float:
        """How much longer than usual replica 0's steps have taken since then, in all."""
        times = self.times()
        first = max(index for index, when in enumerate(times) if when <= start)
        return times[-1] - times[first] - usual * (len(times) - 1 - first)


@contextlib.contextmanager
def fleet_of(
    system: str, *arguments: object, flags: Sequence[object] = (), python: str = sys.executable
) -> Iterator[Fleet]:
    """`arguments` are for replica.py, and `flags` for `roost run`."""
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, system, Path(python), arguments)
        if system == "roost":
            job = ("--out", fleet.folder / "run", "--checkpoint-every", 0, *flags)
            stack.enter_context(running("-m", "roost", "run", *job, *fleet.command))
        if system == "torchrun":
            job = ("--nproc-per-node", REPLICAS, "--max-restarts", 1000)
            launcher = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1")
            stack.enter_context(running(*launcher, *job, *fleet.command))
        if system == "torchft":
            options = ("--bind", LIGHTHOUSE, "--min_replicas", 1, *TUNED * ("--tuned" in arguments))
            program = Path(python).with_name("torchft_lighthouse")
            lighthouse = stack.enter_context(running(*options, program=program))
            time.sleep(4)
            assert lighthouse.poll() is None, "TorchFT does not start; BENCH_VERBOSE=1 shows why"
        fleet.start_missing()
        for replica in range(REPLICAS):
            fleet.wait_for_steps(5, replica)
        yield fleet
