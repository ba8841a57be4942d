"""One rank of the torchrun side of recovery.py.

It is the kindest case for restarting everything: a model of one small layer, and a checkpoint after
every step, so that nothing is computed twice.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
rank, restart = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group(
    "gloo",
    init_method=(folder / f"rendezvous-{restart}").as_uri(),
    rank=rank,
    world_size=int(os.environ["WORLD_SIZE"]),
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
checkpoint, draft = folder / "checkpoint.pt", folder / "draft.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

with (folder / f"rank-{rank}").open("a", buffering=1) as log:
    while True:
        optimizer.zero_grad()
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, draft)
            draft.replace(checkpoint)
        print(os.getpid(), time.time(), file=log)
