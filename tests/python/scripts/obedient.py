"""A training script that fails when and where a test tells it to.

The file orders/REPLICA-PHASE holds a statement, which that replica runs once, in that phase. The
job ends after a step at which orders/stop exists. Each replica logs its state's hash at each step.
"""

import hashlib
import os
import signal
import threading
import time
from pathlib import Path

import torch

import roost.ft
from roost.ft._state import Snapshot

SHARES = 7
ORDERS = Path("orders")
REPLICA = os.environ.get("ROOST_REPLICA")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_soon():
    threading.Timer(0.001, die).start()


def obey(phase, **names):
    for order in (ORDERS / f"{REPLICA}-{phase}", ORDERS / f"any-{phase}"):
        taken = order.with_name(f"taken-{os.getpid()}")
        try:
            order.rename(taken)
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


def train(report, total=None):
    options = {"seed": 0, "width": 48}
    obey("start", options=options)
    model = torch.nn.Sequential(
        torch.nn.Linear(48, options["width"]),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(options["width"], 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    counter, noise = Counter(), {"sum": 0.0}
    state = {"optimizer": optimizer, "schedule": schedule, "counter": counter, "noise": noise}
    replica = roost.ft.Replica(model, state, shares=SHARES, seed=options["seed"])

    for step in replica.steps(total):
        counter.value += 1
        for share in step.shares():
            obey("forward")
            inputs = torch.randn(1 + share.number % 3, 48)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            share.backward(loss, weight=len(inputs), stop=(ORDERS / "stop").exists())
            if REPLICA is not None:
                time.sleep(0.004)  # Keeps the number of steps, which the test recomputes, small.
            obey("backward")
        obey("committed")
        optimizer.step()
        obey("optimizer")
        schedule.step()
        noise["sum"] += torch.rand(1).item()
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        rest = repr((counter.value, noise, step.metrics["loss"])).encode()
        report(step.number, hashlib.sha256(weights + rest).hexdigest())
        if total is None and step.metrics["stop"] > 0:
            break
    obey("end")


def log(step, digest):
    with Path("hashes").open("a") as file:
        file.write(f"{step} {digest}\n")


if __name__ == "__main__":
    parts = Snapshot.parts
    Snapshot.parts = lambda self: (obey("donating"), parts(self))[1]
    torch.manual_seed(0)
    obey("seeding")
    assert not (ORDERS / "broken").exists()
    train(log)
