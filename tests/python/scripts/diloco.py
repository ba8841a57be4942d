"""Trains for the steps in its argument, or with `null` until the file `stop` exists."""

import json
import os
import sys
import time
from pathlib import Path

import torch

import roost.ft

SHARES = 4
DEVICE = "cuda" if os.environ.get("ON_GPU") else "cpu"


def build():
    torch.manual_seed(0)
    # The middle weight is larger than a bucket, and than several chunks of the all-reduce.
    sizes = [(6, 600), (600, 600), (600, 1)]
    model = torch.nn.Sequential(*(torch.nn.Linear(n, m) for n, m in sizes)).to(DEVICE)
    # Faults decide who trains what, and at five times this rate some outcomes diverge.
    return model, torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


def loss_of(model, number):
    inputs = torch.randn(3, 6, generator=torch.Generator().manual_seed(number)).to(DEVICE)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def main(total):
    model, optimizer = build()
    torch.distributed.init_process_group("gloo")
    world = torch.distributed.group.WORLD
    replica = roost.ft.Replica(model, {"optimizer": optimizer}, shares=SHARES, data_group=world)
    for step in replica.steps(total):
        for share in step.shares():
            share.backward(loss_of(model, share.number))
        if step.replaying and Path("slow").exists():
            time.sleep(0.01)
        optimizer.step()
        if step.number % 7 == 0:  # Also while a fragment is on its way.
            assert replica.once(lambda number=step.number: number) == step.number
        if Path("stop").exists():
            replica.stop()
    if world.rank() == 0:
        torch.save(
            {k: v.cpu() for k, v in model.state_dict().items()},
            f"final-{os.environ['ROOST_REPLICA']}.pt",
        )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
