"""What faults, healing, checkpoints and Roost itself add to a step, against TorchFT and DDP.

The first argument is the Python of an environment with torchft, and any others name parts to run.
Run it on a machine that does nothing else, and in a network namespace, as `make bench` does.
"""

from __future__ import annotations

import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from figures import Figure, fraction, seconds_of, verdict
from fleet import REPLICAS, Fleet, fleet_of
from jobs import read_events, wait_for

GIBIBYTE = ("--ballast", 1024)
TUNED = ("--tuned", "--gloo-timeout", 4)  # It must outlast the healing of that much.
FAULTS = 5
STEPS = 150
CHECKPOINT_EVERY = 120


def kill_and_heal(fleet: Fleet) -> tuple[float, float]:
    """The delays that each adds to a survivor's steps."""
    victim, start, join = REPLICAS - 1, fleet.folder / "start", fleet.folder / "join"
    start.touch()
    join.touch()
    usual = fleet.usual_step(20)
    time.sleep(random.random() * usual)
    assert fleet.kill(victim)
    killed = time.time()
    fleet.wait_for_steps(4)
    at_kill = fleet.delay_since(killed, usual)

    def is_at_start() -> bool:
        fleet.start_missing()
        return start.with_suffix(".reached").exists()

    wait_for(is_at_start)
    start.with_suffix(".reached").unlink()
    wait_for(join.with_suffix(".reached").exists)
    usual = fleet.usual_step(20)
    began = time.time()
    join.with_suffix(".reached").unlink()
    fleet.wait_for_steps(2, victim)
    return at_kill, fleet.delay_since(began, usual)


def fault_delays(name: str, fleet: Fleet) -> tuple[Figure, Figure]:
    kill, heal = map(Figure, zip(*(kill_and_heal(fleet) for _ in range(FAULTS)), strict=True))
    print(f"{name:18} a kill {kill.shown('ms')}, healing {heal.shown('ms')}", flush=True)
    return kill, heal


def compare_faults(peer: str, tuned: bool) -> None:
    with fleet_of("roost", *GIBIBYTE, flags=("--batch", "elastic")) as fleet:
        kill, heal = fault_delays("Roost", fleet)
    name = "TorchFT, tuned" if tuned else "TorchFT"
    with fleet_of("torchft", *GIBIBYTE, *TUNED * tuned, python=peer) as fleet:
        their_kill, their_heal = fault_delays(name, fleet)
    fraction(f"delay at a kill, against {name}", kill, their_kill, 5 if tuned else 100)
    fraction(f"delay at healing, against {name}", heal, their_heal, 5)


def compare_steps(peer: str) -> None:
    steps = {}
    for system in ("local", "ddp", "torchft", "roost"):
        with fleet_of(system, python=peer if system == "torchft" else sys.executable) as fleet:
            steps[system] = fleet.usual_step(STEPS)
        print(f"{system:18} a step {steps[system].shown('ms')}", flush=True)
    own = {system: steps[system] - steps["local"] for system in ("roost", "torchft")}
    ratio = steps["roost"] / steps["ddp"]
    fraction("own cost in a step, of TorchFT's", own["roost"], own["torchft"], 1)
    verdict("a step, over DDP's", f"{ratio:.3f}", "1.05", ratio <= 1.05)


def compare_checkpoints() -> None:
    with fleet_of("roost", *GIBIBYTE, flags=("--checkpoint-every", CHECKPOINT_EVERY)) as fleet:
        fleet.wait_for_steps(FAULTS * CHECKPOINT_EVERY + CHECKPOINT_EVERY // 2)
        written = [event["time"] for event in read_events(fleet.folder / "run", "checkpoint")]
        times = fleet.times()
    half, starts = CHECKPOINT_EVERY // 2, [CHECKPOINT_EVERY * (n + 1) - 1 for n in range(FAULTS)]
    assert all(end < times[at + half] for at, end in zip(starts, written, strict=True))

    def delay_of(steps: int) -> Figure:
        """The write is over within half a period, so the half before it shows what is usual."""
        return Figure(
            times[at + steps] - times[at] - (times[at] - times[at - half]) * steps / half
            for at in starts
        )

    import torch

    state = [torch.ones(1 << 24) for _ in range(16)]
    with tempfile.TemporaryDirectory() as folder:
        path, saves = Path(folder, "state.pt"), []
        for _ in range(FAULTS):
            saves.append(seconds_of(lambda: torch.save(state, path)))
            path.unlink()
    theirs = Figure(saves)
    print(f"a checkpoint adds {delay_of(1).shown('ms')} to the step in which it is copied,")
    print(f"and {delay_of(half).shown('ms')} in all; torch.save takes {theirs.shown('ms')}")
    took = Figure(end - times[at] for at, end in zip(starts, written, strict=True))
    print(f"it is on the disk after {took.shown('s')}")
    fraction("held up by a checkpoint, of torch.save", delay_of(half), theirs, 5)


def main() -> None:
    peer = str(Path(sys.argv[1]).absolute())
    parts: dict[str, Callable[[], None]] = {
        "steps": lambda: compare_steps(peer),
        "defaults": lambda: compare_faults(peer, tuned=False),
        "tuned": lambda: compare_faults(peer, tuned=True),
        "checkpoints": compare_checkpoints,
    }
    for name in sys.argv[2:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
