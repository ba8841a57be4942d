"""Goes back to an earlier state, and prints how much more of the GPU that took."""

import torch

import roost
from roost.ft._state.registered import RegisteredState
from roost.ft._state.restore import restore

device = roost.local_device()
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(2))).to(device)
optimizer = torch.optim.AdamW(model.parameters())
extra = {"best": model[0].weight, "sums": [torch.zeros(1024, 1024).to(device)]}
state = RegisteredState(model, {"optimizer": optimizer, "extra": extra})


def step():
    model(torch.ones(1, 1024).to(device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    extra["sums"][0] += model[1].weight.detach()


def contents():
    return [part.cpu().clone() for part in state.snapshot().parts()]


step()
extra["best"] = extra["sums"][0] + 7  # What a fresh process holds twice has become two things.
head, earlier = state.snapshot().head, contents()
step()
extra["best"] = model[0].weight
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.max_memory_allocated() + (4 << 20)  # For the one that has no place.
restore(state, head, earlier, from_peers=True)
growth = torch.cuda.max_memory_allocated() - before
assert all(torch.equal(*pair) for pair in zip(earlier, contents(), strict=True))
print(growth)
