"""From a SIGKILL to the victim's next committed work: Roost against torchrun, in one run.

Both have four processes, and are killed from outside at a random moment. Roost trains its default
Llama; torchrun gets a far smaller model, and a checkpoint at every step, so that it computes
nothing twice. Run it on a machine that does nothing else, and in a network namespace, as
`make bench` does: torchrun listens on a fixed port of every interface.
"""

from __future__ import annotations

import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from figures import Figure, fraction
from fleet import REPLICAS, Fleet, fleet_of
from jobs import read_events, running, wait_for

KILLS = 9


def kill_at_random(pid: int) -> float:
    time.sleep(1 + random.random())
    now = time.time()
    os.kill(pid, signal.SIGKILL)
    return now


def roost_recovery(folder: Path, replica: int, job: subprocess.Popen[bytes]) -> tuple[float, float]:
    """The seconds from a kill to the first commit without the victim, and to its own next."""

    def events(name: str) -> list[dict[str, Any]]:
        if job.poll() is not None:
            raise RuntimeError(f"the job has ended with status {job.returncode}")
        return [e for e in read_events(folder, name) if e.get("replica", replica) == replica]

    def first_work_after(number: int) -> dict[str, Any] | None:
        steps = events("step")
        return next((s for s in steps if s["step"] > number and replica in s["replicas"]), None)

    wait_for(lambda: first_work_after(0))
    killed = kill_at_random(
        [e for e in events("proc_started") if e["role"] == "trainer"][-1]["pid"]
    )
    healed = wait_for(lambda: next((e for e in events("healed") if e["time"] > killed), None))
    back = wait_for(lambda: first_work_after(healed["step"]))
    without = next(s for s in events("step") if s["time"] > killed and replica not in s["replicas"])
    return without["time"] - killed, back["time"] - killed


def torchrun_recovery(fleet: Fleet, rank: int) -> float:
    fleet.wait_for_steps(1, rank)
    killed = kill_at_random(victim := fleet.pid(rank))
    steps = wait_for(
        lambda: [s for s in fleet.steps(rank) if s.time > killed and s.pid != victim] or None
    )
    return steps[0].time - killed


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running(
            "-m", "roost", "train", "--out", folder, "--replicas", REPLICAS, "--steps", 10**6
        ) as job:
            ours = Figure(roost_recovery(folder, kill % REPLICAS, job)[1] for kill in range(KILLS))
    with fleet_of("torchrun", "--width", 128, "--seconds", 0, "--checkpoint-every", 1) as fleet:
        theirs = Figure(torchrun_recovery(fleet, kill % REPLICAS) for kill in range(KILLS))
    fraction(f"Roost {ours.shown('s')}, torchrun {theirs.shown('s')}", ours, theirs, 20)


if __name__ == "__main__":
    main()
