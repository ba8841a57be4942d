"""Four copies of replica.py, under any of the systems that are compared."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobs import running, wait_for, whole_lines

REPLICAS = 4
REPLICA = Path(__file__).with_name("replica.py")
LIGHTHOUSE = "127.0.0.1:29510"
# A short join timeout would only make slow groups drop out and heal again and again.
TUNED = ("--quorum_tick_ms", 10, "--heartbeat_timeout_ms", 300)


class Fleet:
    def __init__(
        self, stack: contextlib.ExitStack, system: str, python: Path, arguments: Sequence[object]
    ) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.command = (REPLICA, system, self.folder, *arguments)
        self._stack = stack
        self._system = system
        self._python = python

    def start(self, replica: int) -> None:
        if self._system != "roost":  # Whose launcher does that.
            variables = {"REPLICA_GROUP_ID": replica, "TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}"}
            self._stack.enter_context(running(*self.command, program=self._python, **variables))

    def times(self, replica: int = 0) -> list[float]:
        """Of the steps that it has committed."""
        return [float(line.split()[0]) for line in whole_lines(self.folder / f"steps-{replica}")]

    def pid(self, replica: int) -> int:
        return int(whole_lines(self.folder / f"steps-{replica}")[-1].split()[1])

    def wait_for_steps(self, count: int, replica: int = 0) -> None:
        goal = len(self.times(replica)) + count
        wait_for(lambda: len(self.times(replica)) >= goal)

    def usual_step(self, count: int) -> float:
        """The median of the next steps."""
        self.wait_for_steps(count + 1)
        return statistics.median(b - a for a, b in itertools.pairwise(self.times()[-count - 1 :]))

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
        if system == "torchft":
            options = ("--bind", LIGHTHOUSE, "--min_replicas", 1, *TUNED * ("--tuned" in arguments))
            program = Path(python).with_name("torchft_lighthouse")
            lighthouse = stack.enter_context(running(*options, program=program))
            time.sleep(4)
            assert lighthouse.poll() is None, "TorchFT does not start; BENCH_VERBOSE=1 shows why"
        for replica in range(REPLICAS):
            fleet.start(replica)
        for replica in range(REPLICAS):
            fleet.wait_for_steps(5, replica)
        yield fleet
