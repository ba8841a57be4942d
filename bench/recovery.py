"""From a SIGKILL to the victim's next committed work: Roost against torchrun, in one run.

Both have four processes, and are killed from outside at a random moment. Roost trains its default
Llama; torchrun gets a far smaller model. Run it on a machine that does nothing else, and in
a network namespace, as `make bench` does: torchrun listens on a fixed port of every interface.
"""

from __future__ import annotations

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jobs import read_events, running, wait_for, whole_lines

REPLICAS = 4
KILLS = 9
TARGET = 1 / 5


def kill_at_random(pid: int) -> float:
    time.sleep(1 + random.random())
    now = time.time()
    os.kill(pid, signal.SIGKILL)
    return now


def roost_recovery(folder: Path, replica: int) -> float:
    def events(name: str) -> list[dict[str, Any]]:
        return [e for e in read_events(folder, name) if e.get("replica", replica) == replica]

    def first_work_after(number: int) -> dict[str, Any] | None:
        steps = events("step")
        return next((s for s in steps if s["step"] > number and replica in s["replicas"]), None)

    wait_for(lambda: first_work_after(0))
    killed = kill_at_random(
        [e for e in events("proc_started") if e["role"] == "trainer"][-1]["pid"]
    )
    healed = wait_for(lambda: next((e for e in events("healed") if e["time"] > killed), None))
    return float(wait_for(lambda: first_work_after(healed["step"]))["time"] - killed)


def torchrun_recovery(folder: Path, rank: int) -> float:
    def steps() -> list[list[str]]:
        return [line.split() for line in whole_lines(folder / f"rank-{rank}")]

    began = time.time()
    victim = wait_for(lambda: next((pid for pid, t in steps() if float(t) > began), None))
    killed = kill_at_random(int(victim))
    restarted = wait_for(
        lambda: next((t for pid, t in steps() if float(t) > killed and pid != victim), None)
    )
    return float(restarted) - killed


def describe(name: str, seconds: list[float]) -> float:
    median = statistics.median(seconds)
    print(f"{name:9} median {median:.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}")
    return median


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running(
            "-m", "roost", "train", "--out", folder, "--replicas", REPLICAS, "--steps", 10**6
        ):
            ours = [roost_recovery(folder, kill % REPLICAS) for kill in range(KILLS)]
        with running(
            *("-m", "torch.distributed.run"),
            *("--nproc-per-node", REPLICAS, "--max-restarts", KILLS, "--master-addr", "127.0.0.1"),
            *(Path(__file__).with_name("torchrun_worker.py"), folder),
        ):
            theirs = [torchrun_recovery(folder, kill % REPLICAS) for kill in range(KILLS)]
    ratio = describe("Roost", ours) / describe("torchrun", theirs)
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"ratio     1/{1 / ratio:.1f} over {KILLS} kills each; the target of 1/5 is {verdict}")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
