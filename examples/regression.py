"""Fits a small network with roost.ft. These two commands print the same checksum:

OMP_NUM_THREADS=1 python examples/regression.py
roost run --replicas 3 --inject kill:step=100 examples/regression.py
"""

import hashlib

import torch

import roost.ft


def load(key: roost.ft.ShareKey) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(key.seed))
    return inputs, inputs.sin().sum(1, keepdim=True)


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

replica = roost.ft.Replica(model, {"optimizer": optimizer}, shares=12, data=load)
for step in replica.steps(500):
    for share in step.shares():
        inputs, targets = share.batch
        share.backward(torch.nn.functional.mse_loss(model(inputs), targets), weight=len(inputs))
    optimizer.step()
    if step.leader and step.number % 100 == 0:
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        checksum = hashlib.sha256(weights).hexdigest()[:16]
        print(f"step {step.number}: loss {step.metrics['loss']:.4f}, checksum {checksum}")
