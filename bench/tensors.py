"""Distributed tensors: the rate of small operations, resharding, and the workers' memory.

Usage: tensors.py PEERS_PYTHON. Run it on a machine that does nothing else, in a network namespace.
"""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from figures import Figure, hand_over, in_turns, measured_by, timed

ROUNDS = 7
SIDE = 1 << 14  # Of 1 GiB of floats.
OPERATIONS_IN_A_TURN = 5


def small_operations(count: int) -> torch.Tensor:
    x, weight = torch.ones(4, 4), torch.ones(4, 4)
    for turn in range(count // OPERATIONS_IN_A_TURN):
        x = (x.t() @ weight + turn / count).tanh().mul_(0.5)
    return x


def operation_time(package: str) -> Figure:
    """Until the result is back, on two procs."""
    count = 5000
    if package == "fake":
        with importlib.import_module("torch._subclasses").FakeTensorMode():
            return timed(lambda: small_operations(count), ROUNDS).per(count)
    api: Any = importlib.import_module(package)
    # Without GPUs, Monarch runs only on a mesh with this label.
    procs = importlib.import_module(f"{package}.actor").this_host().spawn_procs({"gpus": 2})
    expected = small_operations(count)

    def run() -> None:
        with procs.activate():
            result = small_operations(count)
            fetched = [api.fetch_shard(result, gpus=n) for n in range(2)]
            values = [each.result() for each in fetched]
        assert all(torch.equal(each, expected) for each in values)

    return timed(run, ROUNDS).per(count)


def counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def resharding() -> None:
    """From the rows of two procs to the columns of three others."""
    from roost import inspect, remote
    from roost.actor import current_rank, this_host
    from roost.rdma import RDMABuffer
    from roost.tensor import Sharded

    sources, targets = (this_host().spawn_procs({"n": n}) for n in (2, 3))
    with sources.activate():
        rows = Sharded.from_local(torch.rand(SIDE // 2, SIDE), n=0)
    columns = rows.reshard(targets, n=1)

    def expose(part: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return RDMABuffer(part.tensor.view(-1))

    def read_plainly(part: Any, buffers: list[Any], is_fresh: bool) -> None:
        """The same procs read as much at the same time, in one piece from each source."""
        target = torch.empty_like(part.tensor) if is_fresh else part.tensor
        offset = current_rank().rank * (SIDE // 3) * SIDE * 2
        for buffer, half in zip(buffers, target.view(2, -1), strict=True):
            buffer.read_into(half, offset=offset).get()

    buffers = remote(expose).call(rows).get().values()
    finish = remote(lambda part: None).call
    peak = counter("status", "VmHWM")
    took = in_turns(
        {
            "floor": lambda: remote(read_plainly).call(columns, buffers, False).get(),
            "ours": lambda: finish(rows.reshard(out=columns)).get(),
            "new floor": lambda: remote(read_plainly).call(columns, buffers, True).get(),
            "new ours": lambda: finish(rows.reshard(targets, n=1)).get(),
        },
        ROUNDS,
    )
    print("| 1 GiB into | resharding | plain reads | plain / resharding |\n|---|---|---|---|")
    for name, key in (("memory that is in use", ""), ("new memory", "new ")):
        ours, floor = took[f"{key}ours"], took[f"{key}floor"]
        print(f"| {name} | {ours.shown('ms')} | {floor.shown('ms')} | {floor / ours:.0%} |")
    print(f"The controller's peak memory grew by {counter('status', 'VmHWM') - peak} KiB.")
    corner = remote(lambda part: part.tensor[-1, -1].item())
    assert corner.call(columns).get().item(n=2) == inspect(rows.local[-1, -1], n=1)
    for procs in (sources, targets):
        procs.stop().get()


def memory() -> None:
    from roost import reduce, remote
    from roost.actor import this_host

    resident = remote(lambda: counter("status", "VmRSS")).call
    levels = []
    with this_host().spawn_procs({"n": 2}).activate():
        for _ in range(11):
            reduce(small_operations(10_000).expand(5000, 4, 4), "n")
            levels.append(max(resident().get().values()) / 1024)
    print(
        f"A worker has {levels[0]:.1f} MiB after 10,000 operations, {levels[-1]:.1f} MiB after "
        f"100,000 more, and {max(levels):.1f} MiB at most."
    )


def measure_operations(python: str, package: str) -> Figure:
    return measured_by(python, __file__, "--operations", package)["each"]


def main(peers_python: str) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    ours = measure_operations(sys.executable, "roost")
    print("| | a small operation | this / Roost |\n|---|---|---|")
    print(f"| Roost | {ours.shown('µs')} | |")
    for name, python, package in (
        ("Monarch", peers_python, "monarch"),
        ("torch's fake tensors, which compute nothing", sys.executable, "fake"),
    ):
        theirs = measure_operations(python, package)
        print(f"| {name} | {theirs.shown('µs')} | {theirs / ours:.1f} |", flush=True)
    resharding()
    memory()


if __name__ == "__main__":
    if sys.argv[1] == "--operations":
        hand_over({"each": operation_time(sys.argv[2])})
    else:
        main(sys.argv[1])
