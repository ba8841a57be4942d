"""What faults, healing, checkpoints and Roost itself add to a step, against TorchFT and DDP.

The argument is the Python of an environment with torchft. Run it on a machine that does nothing
else, and in a network namespace, as `make bench` does.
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

from fleet import REPLICAS, Fleet, fleet_of
from jobs import read_events, verdict, wait_for

GIBIBYTE = ("--ballast", 1024)
FAULTS = 5
STEPS = 150
CHECKPOINT_EVERY = 60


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


def compare_faults(peer: str) -> list[bool]:
    with fleet_of("roost", *GIBIBYTE, flags=("--batch", "elastic")) as fleet:
        kill, heal = fault_delays("Roost", fleet)
    with fleet_of("torchft", *GIBIBYTE, python=peer) as fleet:
        default_kill, default_heal = fault_delays("TorchFT", fleet)
    with fleet_of("torchft", *GIBIBYTE, "--tuned", python=peer) as fleet:
        tuned_kill, tuned_heal = fault_delays("TorchFT, tuned", fleet)
    return [
        fraction("delay at a kill, of TorchFT's", kill, default_kill, 100),
        fraction("delay at a kill, of TorchFT's tuned", kill, tuned_kill, 5),
        fraction("delay at healing, of TorchFT's better", heal, min(default_heal, tuned_heal), 5),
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
        usual, began = fleet.usual_step(30), time.time()
        wait_for(lambda: len(read_events(fleet.folder / "run", "checkpoint")) == FAULTS)
        ours = fleet.delay_since(began, usual) / FAULTS
    import torch

    state, saves = [torch.ones(1 << 24) for _ in range(16)], []
    for _ in range(FAULTS):
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            torch.save(state, Path(folder, "state.pt"))
            saves.append(time.time() - began)
    theirs = statistics.median(saves)
    print(f"a checkpoint holds Roost up for {ours * 1e3:.0f} ms; torch.save: {theirs * 1e3:.0f}")
    return [fraction("held up by a checkpoint, of torch.save", ours, theirs, 5)]


def fraction(name: str, ours: float, theirs: float, target: int) -> bool:
    figure = f"1/{theirs / ours:.1f}" if ours > 0 else "none"
    return verdict(name, figure, f"1/{target}", ours * target <= theirs)


def main() -> None:
    peer = str(Path(sys.argv[1]).absolute())
    sys.exit(not all([*compare_steps(peer), *compare_faults(peer), *compare_checkpoints()]))


if __name__ == "__main__":
    main()
