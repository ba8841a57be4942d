"""Roost's all-reduce against Gloo's and Open MPI's, each from Python and on the same arrays.

The argument is the Python of an environment with mpi4py. Roost and Gloo take turns in the same
processes, and Open MPI runs right after them.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
from figures import Figure, unpacked, verdict
from jobs import running

# Bytes, and calls in a turn.
SIZES = {
    "4 KiB": (4 << 10, 2000),
    "64 KiB": (64 << 10, 1000),
    "1 MiB": (1 << 20, 100),
    "16 MiB": (16 << 20, 10),
    "64 MiB": (64 << 20, 4),
}
MOST_CALLS_OF_GLOO = 100
TURNS = 7
# The speed-ups that are wanted, by the peer, the size and the path. Those over MPI are for 2 ranks.
TARGETS = {
    ("Gloo", "4 KiB", "one host"): 5,
    ("Gloo", "64 MiB", "TCP"): 1,
    ("Gloo", "64 MiB", "one host"): 2,
    ("MPI", "4 KiB", "one host"): 0.5,
    ("MPI", "64 KiB", "one host"): 1,
    ("MPI", "1 MiB", "one host"): 1,
    ("MPI", "16 MiB", "one host"): 2,
    ("MPI", "64 MiB", "one host"): 2,
}

Way = Callable[[Any], Callable[[], object]]
"""Gives the call that sums that array in place."""


def measure(ways: Mapping[str, Way], rank: int, ranks: int, output: Path) -> None:
    results = {}
    for name, (size, calls) in SIZES.items():
        vector = numpy.empty(size // 4, numpy.float32)
        turns: dict[str, list[float]] = {way: [] for way in ways}
        for way in [*ways] * TURNS:
            call, count = (
                ways[way](vector),
                min(calls, MOST_CALLS_OF_GLOO) if way == "Gloo" else calls,
            )
            vector.fill(rank + 1)
            call()
            assert (vector == ranks * (ranks + 1) / 2).all()
            vector.fill(0)
            call()
            began = time.perf_counter()
            for _ in range(count):
                call()
            turns[way].append((time.perf_counter() - began) / count)
        results[name] = turns
    if rank == 0:
        output.write_text(json.dumps(results))


def in_replica(output: Path) -> None:
    import torch
    import torch.distributed as dist

    import roost.ft

    rank, ranks = int(os.environ["ROOST_REPLICA"]), int(os.environ["NUM_REPLICA_GROUPS"])
    participant = roost.ft.Replica(torch.nn.Linear(1, 1), shares=ranks)._session.participant
    dist.init_process_group("gloo", f"file://{output}-store", rank=rank, world_size=ranks)
    epoch = participant.epoch
    ways: dict[str, Way] = {
        "Gloo": lambda vector: functools.partial(dist.all_reduce, torch.from_numpy(vector)),
        "Roost": lambda vector: functools.partial(
            participant.all_reduce, epoch, vector.view(numpy.uint8), False, 0
        ),
    }
    measure(ways, rank, ranks, output)


def in_mpi_rank(output: Path) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    way = {"MPI": lambda vector: functools.partial(world.Allreduce, MPI.IN_PLACE, vector)}
    measure(way, world.rank, world.size, output)


def compare(ranks: int, path: str, peers_python: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "roost")]
        job = ("-m", "roost", "run", "--out", f"{folder}/run", "--replicas", ranks, __file__)
        with running(*job, "roost", outputs[0], ROOST_SHARED_MEMORY=int(path != "TCP")) as run:
            run.wait()
        if path != "TCP":
            outputs.append(Path(folder, "mpi"))
            flags = ("--allow-run-as-root", "--oversubscribe", "-n", ranks, peers_python, __file__)
            with running(
                *flags, "mpi", outputs[1], program=peers_python.with_name("mpirun")
            ) as run:
                run.wait()
        results = [json.loads(output.read_text()) for output in outputs]
    for size in SIZES:
        times: dict[str, Figure] = {
            k: v for each in results for k, v in unpacked(each[size]).items()
        }
        unit, ours = "ms" if times["Roost"] > 1e-3 else "µs", times.pop("Roost")
        for peer, theirs in times.items():
            name = f"{ranks} ranks, {size}, {path}: {ours.shown(unit)}, {peer} {theirs.shown(unit)}"
            target = TARGETS.get((peer, size, path), 0) if ranks == 2 or peer == "Gloo" else 0
            shown = f"{target}x" if target else "none"
            verdict(name, f"{theirs / ours:.2f}x", shown, theirs >= ours * target)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        {"roost": in_replica, "mpi": in_mpi_rank}[sys.argv[1]](Path(sys.argv[2]))
    else:
        for count in (2, 4):
            compare(count, "one host", Path(sys.argv[1]).absolute())
            compare(count, "TCP", Path(sys.argv[1]).absolute())
