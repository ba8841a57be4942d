"""Replica 2 dies in step 2, when a part of the gradient has been summed and the rest has not."""

import os
import signal
import time
from pathlib import Path

import torch

import roost
import roost.ft
from roost._run.membership import granted

device = roost.local_device() if os.environ.get("ON_GPU") else torch.device("cpu")
# The second gets its gradient first, and is more than what NCCL moves in one turn.
values = torch.linspace(0, 1, 17 << 20).to(device)
model = torch.nn.ParameterList([torch.ones(1), torch.zeros(len(values))]).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
mark = Path("sent-before-the-kill")


def sent():
    return granted().participant.sum_path.nccl_bytes


def die_in_step_2(gradient):
    if os.environ["ROOST_REPLICA"] == "2" and step.number == 2 and not mark.exists():
        deadline = time.monotonic() + 30
        while device.type != "cpu" and sent() == before and time.monotonic() < deadline:
            time.sleep(0.001)
        mark.write_text(str(sent() - before))
        os.kill(os.getpid(), signal.SIGKILL)


model[0].register_hook(die_in_step_2)
replica = roost.ft.Replica(model, {"optimizer": optimizer}, shares=3)
for step in replica.steps(2):
    before = sent()
    for share in step.shares():
        factor = model[0][0] * (share.number + 0.1)
        share.backward(factor * model[1].dot(values))
    optimizer.step()
