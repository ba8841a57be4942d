"""A step of a Llama under Roost, against a plain loop and DDP, and the price of `exact`.

On a GPU it has 1.2B parameters and computes in bf16. On the CPU it is tiny, which only rehearses
this. The arguments are the numbers of replicas and of procs in each, which FSDP2 shards. It prints
a Markdown table, a row at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from figures import Figure, verdict
from jobs import read_events, running, whole_lines

from roost._common.gpus import take_inventory
from roost._common.nccl import shares_gpus

PROGRAM = Path(__file__).parent / "programs/llama.py"
WARM_UP = 2  # DDP makes its buckets anew in the second step.
PATIENCE = 130
SYSTEMS = {
    "a plain loop": ("plain", "any"),
    "the same, with deterministic kernels": ("plain", "deterministic"),
    "DDP": ("ddp", "any"),
    "Roost, elastic": ("roost", "any"),
    "Roost, exact": ("roost", "deterministic"),
    "roost train": ("train", "deterministic"),
}


class Work(NamedTuple):
    """Of each proc."""

    shares: int
    sequences: int
    length: int
    steps: int


def training_flags(model: str, replicas: int, work: Work) -> tuple[object, ...]:
    return (
        *("--model", model, "--steps", work.steps, "--shares", replicas * work.shares),
        *("--share-size", work.sequences, "--seq-len", work.length, "--eval-every", 0),
    )


def measure(
    system: str, kernels: str, model: str, replicas: int, ranks: int, work: Work
) -> tuple[Figure, str]:
    """The seconds of a step, and the last columns of its row."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        program = (PROGRAM, system, kernels, model, folder, replicas, ranks, *work)
        if system in ("roost", "train"):
            flags = (
                *("--out", folder / "run", "--replicas", replicas, "--procs-per-replica", ranks),
                *("--batch", "exact" if kernels == "deterministic" else "elastic"),
                *("--checkpoint-every", 0, "--silence-timeout", 60, "--max-restarts", 0),
            )
            if system == "train":
                command = ("train", *flags, *training_flags(model, replicas, work))
            else:
                command = ("run", *flags, *program)
            started = [running("-m", "roost", *command)]
        else:
            place, procs = {"LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1}, range(replicas * ranks)
            started = [running(*program, RANK=r, LOCAL_RANK=r, **place) for r in procs]
        with contextlib.suppress(subprocess.TimeoutExpired):  # The steps so far may do.
            for process in [stack.enter_context(each) for each in started]:
                if process.wait(PATIENCE) != 0:
                    raise RuntimeError(f"it ended with status {process.returncode}")
        steps = list(map(json.loads, whole_lines(folder / "steps")))
        if system == "train":
            steps = [{"end": event["time"]} for event in read_events(folder / "run", "step")]
        paths = {event["path"] for event in read_events(folder / "run", "sum_path")}
        if read_events(folder / "run", "fault"):
            raise RuntimeError("a replica failed")
    if len(steps) <= WARM_UP:
        raise TimeoutError(f"it took only {len(steps)} steps in {PATIENCE} s")
    step = Figure(b["end"] - a["end"] for a, b in itertools.pairwise(steps[WARM_UP - 1 :]))
    mfu = f"{steps[0]['load'] / step:.1%}" if steps[0].get("load") else "-"
    memory = "-" if system == "train" else f"{max(each['memory'] for each in steps) / 2**30:.2f}"
    return step, f"{mfu} | {memory} | {', '.join(sorted(paths)) or '-'}"


def main() -> int:
    replicas, ranks = map(int, sys.argv[1:])
    procs, model, work = replicas * ranks, "llama3-1b", Work(4, 2, 2048, 13)
    if not take_inventory().gpus:
        model, work = "llama3-tiny", Work(2, 2, 128, 23)
    elif procs > 1 and shares_gpus():  # All must fit, and NCCL has only sockets between them.
        work = Work(1, 1, 1024, 6)
    print(f"{model}, {procs} x {work.shares} shares of {work.sequences} x {work.length} tokens\n")
    wanted = {
        "HSDP" if ranks > 1 and name == "DDP" else name: each
        for name, each in SYSTEMS.items()
        if procs == 1 or each[0] != "plain"
    }
    baseline = next(iter(wanted))
    print(
        f"| system | a step | over {baseline} | MFU | peak GiB of a proc | path of Roost's sums |"
    )
    print("|---|---|---|---|---|---|", flush=True)
    steps: dict[str, Figure] = {}
    for name, (system, kernels) in wanted.items():
        try:
            steps[name], rest = measure(system, kernels, model, replicas, ranks, work)
        except Exception as error:  # The other rows still count.
            print(f"| {name} | failed: {error} | | | | |", flush=True)
            continue
        ratio = steps[name] / steps.get(baseline, math.nan)
        print(f"| {name} | {steps[name].shown('ms')} | {ratio:.3f} | {rest} |", flush=True)
    if steps.keys() != wanted.keys():
        return 1
    peer = "HSDP" if ranks > 1 else "DDP"
    ratio = steps["Roost, elastic"] / steps[peer]
    print()
    verdict(f"An elastic step, of {peer}'s", f"{ratio:.3f}", "1.02", ratio <= 1.02)
    price = steps["Roost, exact"] / steps["Roost, elastic"] - 1
    print(f"\nThe price of `exact` over `elastic`, whose kernels are free here, is {price:+.1%}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
