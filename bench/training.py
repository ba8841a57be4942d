"""What faults, healing, checkpoints and Roost itself add to a step, against TorchFT and DDP.

The first argument is the Python of an environment with torchft, and any others name parts to run.
Run it on a machine that does nothing else, and in a network namespace, as `make bench` does.
"""

from __future__ import annotations

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fleet import REPLICAS, Fleet, fleet_of
from jobs import read_events, verdict, wait_for

GIBIBYTE = ("--ballast", 1024)
FAULTS = 5
STEPS = 150
CHECKPOINT_EVERY = 80


def kill_and_heal(fleet: Fleet) -> tuple[float, float]:
    """The delays that each adds to a survivor's steps."""
    victim, start, join = REPLICAS - 1, fleet.folder / "start", fleet.folder / "join"
    start.touch()
    join.touch()
    usual = fleet.usual_step(20)
    time.sleep(random.random() * usual)
    killed = time.time()
    os.kill(fleet.pid(victim), signal.SIGKILL)
    fleet.wait_for_steps(4)
    at_kill = fleet.delay_since(killed, usual)

    fleet.start(victim)
    wait_for(start.with_suffix(".reached").exists)
    start.with_suffix(".reached").unlink()
    wait_for(join.with_suffix(".reached").exists)
    usual = fleet.usual_step(20)
    began = time.time()
    join.with_suffix(".reached").unlink()
    fleet.wait_for_steps(2, victim)
    return at_kill, fleet.delay_since(began, usual)


def fault_delays(name: str, fleet: Fleet) -> tuple[float, float]:
    kills, heals = zip(*(kill_and_heal(fleet) for _ in range(FAULTS)), strict=True)
    for what, delays in (("a kill", kills), ("healing", heals)):
        print(
            f"{name:18} {what:8} median {statistics.median(delays) * 1e3:7.0f} ms, "
            f"from {min(delays) * 1e3:.0f} to {max(delays) * 1e3:.0f}",
            flush=True,
        )
    return statistics.median(kills), statistics.median(heals)


def compare_faults(peer: str, tuned: bool) -> list[bool]:
    with fleet_of("roost", *GIBIBYTE, flags=("--batch", "elastic")) as fleet:
        kill, heal = fault_delays("Roost", fleet)
    name = "TorchFT, tuned" if tuned else "TorchFT"
    with fleet_of("torchft", *GIBIBYTE, *["--tuned"] * tuned, python=peer) as fleet:
        their_kill, their_heal = fault_delays(name, fleet)
    return [
        fraction(f"delay at a kill, against {name}", kill, their_kill, 5 if tuned else 100),
        fraction(f"delay at healing, against {name}", heal, their_heal, 5),
    ]


def compare_steps(peer: str) -> list[bool]:
    steps = {}
    for system in ("local", "ddp", "torchft", "roost"):
        with fleet_of(system, python=peer if system == "torchft" else sys.executable) as fleet:
            steps[system] = fleet.usual_step(STEPS)
        print(f"{system:18} a step   median {steps[system] * 1e3:7.1f} ms", flush=True)
    own = {system: steps[system] - steps["local"] for system in ("roost", "torchft")}
    ratio = steps["roost"] / steps["ddp"]
    return [
        fraction("own cost in a step, of TorchFT's", own["roost"], own["torchft"], 1),
        verdict("a step, over DDP's", f"{ratio:.3f}", "1.05", ratio <= 1.05),
    ]


def compare_checkpoints() -> list[bool]:
    with fleet_of("roost", *GIBIBYTE, flags=("--checkpoint-every", CHECKPOINT_EVERY)) as fleet:
        fleet.wait_for_steps(FAULTS * CHECKPOINT_EVERY + CHECKPOINT_EVERY // 2)
        assert len(read_events(fleet.folder / "run", "checkpoint")) == FAULTS
        times = fleet.times()

    def lasting(first: int, last: int) -> float:
        """The mean time from the end of step `first` to that of `last`, after a checkpoint."""
        starts = (CHECKPOINT_EVERY * (count + 1) - 1 for count in range(FAULTS))
        return statistics.mean(times[start + last] - times[start + first] for start in starts)

    # The write is over within half a period, so the other half shows what is usual.
    half = CHECKPOINT_EVERY // 2
    ours, at_once = lasting(0, half) - lasting(-half, 0), lasting(0, 1) - lasting(-half, 0) / half
    print(f"a checkpoint adds {at_once * 1e3:.0f} ms to the step in which it is copied")
    import torch

    state, saves = [torch.ones(1 << 24) for _ in range(16)], []
    for _ in range(FAULTS):
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            torch.save(state, Path(folder, "state.pt"))
            saves.append(time.time() - began)
    theirs = statistics.median(saves)
    print(f"and {ours * 1e3:.0f} ms in all while it is written; torch.save: {theirs * 1e3:.0f}")
    return [fraction("held up by a checkpoint, of torch.save", ours, theirs, 5)]


def fraction(name: str, ours: float, theirs: float, target: int) -> bool:
    figure = f"1/{theirs / ours:.1f}" if ours > 0 else "none"
    return verdict(name, figure, f"1/{target}", ours * target <= theirs)


def main() -> None:
    peer = str(Path(sys.argv[1]).absolute())
    parts: dict[str, Callable[[], list[bool]]] = {
        "steps": lambda: compare_steps(peer),
        "defaults": lambda: compare_faults(peer, tuned=False),
        "tuned": lambda: compare_faults(peer, tuned=True),
        "checkpoints": compare_checkpoints,
    }
    met = [each for name in sys.argv[2:] or parts for each in parts[name]()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
