"""What averaging adds to a step of real models, under Roost's two interfaces and under DDP.

Each system has two replicas, which stay alive and take turns with the others', so that a slow spell
of the machine hits all alike. The arguments name the cases to run.
"""

from __future__ import annotations

import contextlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Listener
from pathlib import Path
from typing import NamedTuple

from figures import Figure, verdict
from jobs import running

PROGRAM = Path(__file__).parent / "programs/stepper.py"
REPLICAS = 2
WARM_UP_STEPS = 5
TURNS = 15
TURN_SECONDS = 0.5
LEAST_STEPS_IN_A_TURN = 2


class Case(NamedTuple):
    shape: str
    target: float = 0.5
    """The most that Roost may add to a step, as a fraction of what DDP adds."""
    shares: int = 1
    """For each replica."""
    ranks: int = 1
    compile: bool = False


CASES = {
    "mlp": Case("mlp"),
    "tensors": Case("tensors"),
    "tensors-8-shares": Case("tensors", 1, shares=8),
    "gpt2": Case("gpt2", 0.25),
    "llama": Case("llama"),
    "llama-4-shares": Case("llama", 1, shares=4),
    "llama-compiled": Case("llama", compile=True),
    "llama-fsdp2": Case("llama", ranks=2),
    "resnet": Case("resnet"),
    "lora": Case("lora"),
    "mixture": Case("mixture"),
    # Nothing was tuned to these.
    "t5": Case("t5"),
    "vit": Case("vit"),
    "mobilenet": Case("mobilenet"),
    "qwen-bf16": Case("qwen-bf16"),
}

Turn = Callable[[int], tuple[float, float]]
"""Takes that many steps. Gives the seconds of one, and a proc's peak of resident memory in MiB."""


@contextlib.contextmanager
def started(system: str, case: Case) -> Iterator[Turn]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(Listener(str(folder / "socket"), backlog=16))
        sizes = REPLICAS, case.ranks, case.shares, int(case.compile)
        program, procs = (PROGRAM, system, case.shape, folder, *sizes), REPLICAS * case.ranks
        if system in ("ft", "torchft"):
            job = ("--out", folder / "run", "--checkpoint-every", 0, "--max-restarts", 0)
            shape = ("--replicas", REPLICAS, "--procs-per-replica", case.ranks)
            stack.enter_context(running("-m", "roost", "run", *job, *shape, *program))
        else:
            for rank in range(procs):
                stack.enter_context(running(*program, RANK=rank, OMP_NUM_THREADS=1))
        links = [stack.enter_context(listener.accept()) for _ in range(procs)]

        def turn(count: int) -> tuple[float, float]:
            for link in links:
                link.send(count)
            seconds, kibibytes = map(max, zip(*(link.recv() for link in links), strict=True))
            return seconds, kibibytes / 1024

        turn(WARM_UP_STEPS)
        yield turn


def compare(name: str, case: Case) -> None:
    systems = ["plain", "ddp", "ft"] + ["torchft"] * (case.ranks == 1)
    with contextlib.ExitStack() as stack:
        turns = {system: stack.enter_context(started(system, case)) for system in systems}
        count = max(math.ceil(TURN_SECONDS / turns["plain"](3)[0]), LEAST_STEPS_IN_A_TURN)
        rounds = [{system: turn(count) for system, turn in turns.items()} for _ in range(TURNS)]
    added, peak = {}, {system: memory for system, (_, memory) in rounds[-1].items()}
    for system in systems:
        step = Figure(each[system][0] for each in rounds)
        added[system] = Figure(each[system][0] - each["plain"][0] for each in rounds)
        print(
            f"{name:17} {system:8} a step {step.shown('ms'):28} of which averaging "
            f"{added[system].shown('ms'):28} peak {peak[system]:,.0f} MiB"
        )
    for system in systems[2:]:
        ratio = added[system] / added["ddp"]
        title = f"{name}: roost.{system}'s averaging, of DDP's"
        verdict(title, f"{ratio:.2f}", str(case.target), ratio <= case.target)
    if case.shape == "gpt2":
        ratio = peak["ft"] / peak["ddp"]
        verdict(f"{name}: roost.ft's peak memory, of DDP's", f"{ratio:.2f}", "1", ratio <= 1)


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        compare(each, CASES[each])
