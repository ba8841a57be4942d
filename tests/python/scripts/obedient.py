"""A training script that fails when and where a test tells it to.

The file orders/REPLICA-PHASE holds a statement, which one rank of that replica runs once, in that
phase. The job ends after a step at which orders/stop exists, or after the step that the only
argument names. Each rank logs its state's hash at each step.
"""

import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import roost.ft
from roost.ft._state.snapshot import Snapshot
from roost.ft._tensors import local_part

SHARES = 7
ORDERS = Path("orders")
# Keeps the steps few, since a test recomputes them, and leaves the processor to restarts.
PAUSE = float(os.environ.get("PAUSE", 0.015))
REPLICA = os.environ.get("ROOST_REPLICA")
DEVICE = "cuda" if os.environ.get("ON_GPU") else "cpu"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_soon():
    threading.Timer(0.001, die).start()


def wait_at(name):
    """Until the test removes the file that this makes."""
    Path(name).touch()
    while Path(name).exists():
        time.sleep(0.005)


def fall_behind(paused_at=set()):  # noqa: B006
    """Lets the others take two steps, however fast they are, unless they stand still."""

    def newest():
        return max(int(line.split()[0]) for line in Path("hashes").read_text().splitlines())

    start, deadline = newest(), time.monotonic() + 1
    while (now := newest()) < start + 2 and now not in paused_at:
        if time.monotonic() > deadline:
            paused_at.add(now)
        time.sleep(0.005)


def flip(tensor):
    """The lowest bit of a weight that is not among the few compared at each step."""
    local_part(tensor.data).view(torch.int32).view(-1)[1] ^= 1


def obey(phase, **names):
    for who in (REPLICA, f"{REPLICA}.{RANK}", "any"):
        taken = ORDERS / f"taken-{os.getpid()}"
        try:
            (ORDERS / f"{who}-{phase}").rename(taken)
        except FileNotFoundError:
            continue
        exec(taken.read_text(), {**globals(), **names})


class Counter:
    """Changes before the shares, which a snapshot must not count twice."""

    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        obey("healing")
        self.value = state["value"]


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    mesh = init_device_mesh(DEVICE, (RANKS,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return mesh


def train(report, total=None):
    options = {"seed": 0, "width": int(os.environ.get("WIDTH", 48))}
    obey("start", options=options)
    model = torch.nn.Sequential(
        torch.nn.Linear(48, options["width"]),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(options["width"], 1),
    )
    # Statistics that each share reads and changes, larger than what a snapshot copies anyway.
    model[1].register_buffer("mean", torch.zeros(32, 48))
    if RANKS == 1:  # FSDP2 needs all ranks to use the same parameters.
        model[2].bias.requires_grad_(False)
        model[2].tied = model[0].bias
        model[2].rare = torch.nn.Parameter(torch.ones(()))
    if DEVICE == "cuda":
        torch.use_deterministic_algorithms(True)
        model.to(roost.local_device())
    data_group = shard(model) if RANKS > 1 else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10_000)  # Warming up.
    counter, noise = Counter(), {"sum": 0.0}
    state = {"optimizer": optimizer, "schedule": schedule, "counter": counter, "noise": noise}

    def warm_up(batch):
        obey("warm-up")
        return model(model[1].mean.add_(1)).mean()

    replica = roost.ft.Replica(
        model,
        state,
        shares=SHARES,
        seed=options["seed"],
        data_group=data_group,
        warm_up=warm_up if os.environ.get("WARM_UP") else None,
    )
    opening = replica.once(lambda: torch.rand(1).item())

    for step in replica.steps(total):
        counter.value += 1
        for share in step.shares():
            obey("rehearsal" if step.replaying else "forward")
            inputs = torch.randn(1 + (share.number + RANK) % 3, 48).to(DEVICE)
            inputs -= model[1].mean.lerp_(inputs[0], 0.1)[-1]
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            if RANKS == 1 and share.number % 10 == 0:  # On one replica, and not in every step.
                loss = loss + (model[2].rare * model[2].tied).square().mean()
            obey("loss", loss=loss)
            share.backward(loss, weight=len(inputs), stop=(ORDERS / "stop").exists())
            if REPLICA is not None and total is None and not os.environ.get("ROOST_VERIFYING"):
                time.sleep(PAUSE)
            obey("backward")
        obey("replaying" if step.replaying else "committed")
        if step.replaying and (ORDERS / "slow").exists():
            fall_behind()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        obey("optimizer", model=model, replica=replica)
        schedule.step()
        noise["sum"] += torch.rand(1).item()
        if step.number % 25 == 0:
            noise["sum"] += replica.once(lambda: (obey("once"), torch.rand(1).item())[1])
        weights = b"".join(local_part(p).cpu().numpy().tobytes() for p in model.parameters())
        rest = repr((opening, counter.value, noise, step.metrics["loss"])).encode()
        report((step.number, RANK), hashlib.sha256(weights + rest).hexdigest())
        if total is None and step.metrics["stop"] > 0:
            break
    replica.once(int)  # Tells a standalone lighthouse that the `break` was the end.
    obey("end")


def log(place, digest):
    with Path("hashes").open("a") as file:
        file.write(f"{place[0]} {place[1]} {digest}\n")


def parts_on_command(snapshot, parts=Snapshot.parts):
    obey("saving" if sys._getframe(1).f_code.co_name == "write" else "donating")
    return parts(snapshot)


if __name__ == "__main__":
    Snapshot.parts = parts_on_command
    torch.manual_seed(0)
    obey("seeding")
    assert not (ORDERS / "broken").exists()
    train(log, *map(int, sys.argv[1:]))
