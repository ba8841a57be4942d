"""Goes on past step 2 and step 10 only once the files `hold-2` and `hold-10` are gone."""

import time
from pathlib import Path

import torch

import roost.ft

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
replica = roost.ft.Replica(model, {"optimizer": optimizer}, shares=2)
for step in replica.steps(12):
    while Path(f"hold-{step.number - 1}").exists():
        time.sleep(0.01)
    for share in step.shares():
        share.backward(model(torch.ones(1)).square().sum())
    optimizer.step()
