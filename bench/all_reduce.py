"""Roost's all-reduce against Gloo's: the same processes take turns at both, from Python."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from figures import unpacked, verdict
from jobs import running

SIZES = {"4 KiB": (4 << 10, 400), "64 MiB": (64 << 20, 4)}  # Bytes, and calls in a turn.
TURNS = 7
TARGETS = {
    ("4 KiB", "one host"): 5,
    ("64 MiB", "TCP"): 1,
    ("64 MiB", "one host"): 2,
    ("64 MiB", "own buckets"): 5,
}


def measure(folder: Path, path: str) -> None:
    """In each replica of a job."""
    import torch
    import torch.distributed as dist
    from torch.utils.dlpack import from_dlpack

    import roost.ft

    rank, ranks = int(os.environ["ROOST_REPLICA"]), int(os.environ["NUM_REPLICA_GROUPS"])
    participant = roost.ft.Replica(torch.nn.Linear(1, 1), shares=ranks)._session.participant
    epoch = participant.voters()[0]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)

    def with_roost(vector: torch.Tensor) -> Callable[[], object]:
        vector.fill_(rank + 1)
        raw = vector.view(torch.uint8)
        participant.all_reduce(epoch, raw, False, 0)
        assert bool((vector == ranks * (ranks + 1) / 2).all())
        vector.zero_()
        return lambda: participant.all_reduce(epoch, raw, False, 0)

    results = {}
    for name, (size, calls) in SIZES.items():
        plain = torch.zeros(size // 4)
        ways: dict[str, Callable[[], object]] = {
            "Gloo": functools.partial(dist.all_reduce, plain),
            path: with_roost(plain),
        }
        if path == "one host" and (name, "own buckets") in TARGETS:
            ways["own buckets"] = with_roost(
                from_dlpack(participant.allocate(size)).view(torch.float32)
            )
        turns: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(TURNS):
            for way, call in ways.items():
                call()
                began = time.perf_counter()
                for _ in range(calls):
                    call()
                turns[way].append((time.perf_counter() - began) / calls)
        results[name] = turns
    if rank == 0:
        (folder / "results").write_text(json.dumps(results))


def compare(ranks: int, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = ("-m", "roost", "run", "--out", f"{folder}/run", "--replicas", ranks)
        with running(*job, __file__, folder, path, ROOST_SHARED_MEMORY=int(path != "TCP")) as run:
            run.wait()
        results = json.loads(Path(folder, "results").read_text())
    for size, samples in results.items():
        times, unit = unpacked(samples), "µs" if "KiB" in size else "ms"
        gloo = times.pop("Gloo")
        for way, ours in times.items():
            name = f"{ranks} ranks, {size}, {way}: {ours.shown(unit)}, Gloo {gloo.shown(unit)}"
            target = TARGETS.get((size, way), 0)
            shown = f"{target}x" if target else "none"
            verdict(name, f"{gloo / ours:.2f}x", shown, gloo >= ours * target)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(Path(sys.argv[1]), sys.argv[2])
    else:
        for count in (2, 4):
            compare(count, "one host")
            compare(count, "TCP")
