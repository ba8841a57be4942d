"""Roost's actors against Monarch's, Ray's and the machine's floors, in one run.

Usage: actors.py PEERS_PYTHON CPP_LATENCY_PROGRAM. Run it on a machine that does nothing else, and
in a network namespace, as `make bench` does: the peers listen on ports and may report usage.
"""

from __future__ import annotations

import json
import math
import os
import pickle
import select
import socket
import subprocess
import sys
from pathlib import Path

from figures import Figure, measured_by, timed, verdict

# The name of each figure, and its unit.
ROWS = {
    "round_trip": ("round trip of a small call", "µs"),
    "awaited": ("the same, awaited, to an async actor", "µs"),
    "pipelined": ("pipelined small call", "µs"),
    "call_16": ("call on 16 procs", "ms"),
    "small_tensor": ("echo of a 4 KiB tensor", "µs"),
    "small_array": ("echo of a 4 KiB array", "µs"),
    "many_tensors": ("echo of 300 tensors of 1 KiB", "ms"),
    "many_arrays": ("echo of 300 arrays of 1 KiB", "ms"),
    "tensor": ("64 MiB tensor argument", "ms"),
    "array": ("64 MiB array argument", "ms"),
    "spawn": ("spawn 16 procs to the first reply", "s"),
    "kill_idle": ("SIGKILL to the error, idle proc", "ms"),
    "kill_large": ("SIGKILL to the error, 1 GiB proc", "ms"),
    "idle_memory": ("idle proc, memory (PSS)", "MiB"),
    "idle_cpu": ("idle proc, CPU", "%"),
}


def bare_round_trip(spinning: bool = False) -> Figure:
    """A spinning end never sleeps. Roost's do not either, while answers come quickly."""
    ours, theirs = socket.socketpair()

    def receive(end: socket.socket) -> bytes:
        while spinning and not select.select([end], [], [], 0)[0]:
            os.sched_yield()
        return end.recv(4096)

    if (child := os.fork()) == 0:
        ours.close()
        while request := receive(theirs):
            theirs.send(pickle.dumps(pickle.loads(request)))
        os._exit(0)

    def ask() -> None:
        ours.send(pickle.dumps(("echo", (1,), {})))
        pickle.loads(receive(ours))

    with ours, theirs:
        seconds = timed(ask, 20_000)
    os.waitpid(child, 0)
    return seconds


def run_cases(python: str, runtime: str, *options: str) -> dict[str, Figure]:
    return measured_by(python, Path(__file__).with_name("actor_cases.py"), runtime, *options)


def measure(python: str, runtime: str) -> dict[str, Figure]:
    # A program has only one cold start.
    runs = [run_cases(python, runtime, *options) for options in ([], *[["--only-spawn"]] * 2)]
    return runs[0] | {"spawn": Figure(run["spawn"] for run in runs)}


def main(peers_python: str, cpp_latency: str) -> None:
    floor, spinning = bare_round_trip(), bare_round_trip(spinning=True)
    roost = measure(sys.executable, "roost")
    cpp = json.loads(subprocess.run([cpp_latency], capture_output=True, check=True).stdout)
    monarch, ray = measure(peers_python, "monarch"), measure(peers_python, "ray")

    print("| | Roost | Monarch | Ray | better peer / Roost |\n|---|---|---|---|---|")
    for key, (name, unit) in ROWS.items():
        values = [each[key] for each in (roost, monarch, ray)]
        cells = [value.shown(unit) for value in values]
        lead = min(values[1:]) / values[0] if values[0] else math.inf
        print(f"| {name} | {' | '.join(cells)} | {lead:.1f} |")
    for key, base, what, target in (
        ("small_tensor", "round_trip", "a small call", 2),
        ("small_array", "round_trip", "a small call", 2),
        ("many_tensors", "clones", "cloning them twice", 3),
        ("many_arrays", "clones", "cloning such tensors twice", 3),
    ):
        ratio = roost[key] / roost[base]
        verdict(f"{ROWS[key][0]}, of {what}", f"{ratio:.1f}", str(target), ratio <= target)
    print(
        f"\nA pickled round trip on a bare socket takes {floor.shown('µs')}, and Roost's call "
        f"{roost['round_trip'] / floor:.1f} times that. With ends "
        f"that spin it takes {spinning.shown('µs')}.\nBetween C++ procs a "
        f"call takes {cpp['call']:.0f} µs, and a byte on a bare socket {cpp['floor']:.0f} µs."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
