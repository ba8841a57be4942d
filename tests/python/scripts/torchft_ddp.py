"""A TorchFT program, which knows nothing of Roost.

Each commit appends `GROUP RANK STEP PARTICIPANTS HASH` to the file `hashes`. The run ends after the
step named in the file `stop`. A group waits in mid-step while the file `hang-GROUP` exists.
"""

import hashlib
import os
import time
from pathlib import Path

import torch
import torchft

GROUP, RANK = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ.get("RANK", 0))
DEVICE = "cuda" if os.environ.get("ON_GPU") else "cpu"

torch.manual_seed(os.getpid())
model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
model.to(DEVICE)
inner = torch.optim.AdamW(model.parameters())


def load(state):
    model.load_state_dict(state["model"])
    inner.load_state_dict(state["optimizer"])


manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
    min_replica_size=1,
    replica_id=f"ddp_{GROUP}",
)
ddp = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, inner)

while not (Path("stop").exists() and manager.current_step() >= int(Path("stop").read_text())):
    optimizer.zero_grad()
    before = manager.current_step()
    while Path(f"hang-{GROUP}").exists():
        time.sleep(0.01)
    ddp(torch.randn(4, 8).to(DEVICE)).square().mean().backward()
    optimizer.step()
    if (step := manager.current_step()) > before:
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        digest = hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest()
        with Path("hashes").open("a") as file:
            file.write(f"{GROUP} {RANK} {step} {manager.num_participants()} {digest}\n")
    time.sleep(0.01)  # Leaves the processor to the groups that are starting.

if GROUP == 1:  # Programs may do this, or just end.
    manager.shutdown()
