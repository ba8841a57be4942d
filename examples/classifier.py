"""The result of docs/training/converting.md: a DDP script that evaluates, logs and saves.

roost run --nnodes 2 --nproc-per-node 2 --inject kill:step=40 examples/classifier.py
"""

import functools
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import roost.ft

BATCH, SHARES, EPOCHS = 16, 4, 6

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(4096, 2)
labels = (points.norm(dim=1) > 1).long()
dataset, held_out = TensorDataset(points[:3584], labels[:3584]), (points[3584:], labels[3584:])
steps_per_epoch = len(dataset) // (BATCH * dist.get_world_size() * SHARES)


@functools.lru_cache(2)
def order(epoch: int) -> torch.Tensor:
    return torch.randperm(len(dataset), generator=torch.Generator().manual_seed(epoch))


def load(key: roost.ft.ShareKey) -> list[torch.Tensor]:
    epoch, index = divmod(key.number, steps_per_epoch * SHARES)
    first = (index * key.data_ranks + key.data_rank) * BATCH
    return default_collate([dataset[row] for row in order(epoch)[first : first + BATCH].tolist()])


@torch.no_grad()
def evaluate() -> float:
    model.eval()
    accuracy = (model(held_out[0]).argmax(1) == held_out[1]).float().mean().item()
    model.train()
    return accuracy


def save() -> None:
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt.draft")
        Path("model.pt.draft").replace("model.pt")


model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
total = EPOCHS * steps_per_epoch
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
best = {"accuracy": 0.0}

replica = roost.ft.Replica(
    model,
    {"optimizer": optimizer, "schedule": schedule, "best": best},
    shares=SHARES,
    data=load,
    workers=1,
    data_group=dist.group.WORLD,
)
for step in replica.steps(total):
    for share in step.shares():
        inputs, targets = share.batch
        share.backward(nn.functional.cross_entropy(model(inputs), targets), weight=len(targets))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step.number % steps_per_epoch == 0:
        best["accuracy"] = max(best["accuracy"], replica.once(evaluate))
        if step.leader:
            print(
                f"step {step.number}: loss {step.metrics['loss']:.4f}, best {best['accuracy']:.3f}"
            )
        if best["accuracy"] > 0.995:
            replica.stop()
replica.once(save)
