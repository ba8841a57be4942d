"""Trains an MLP in two pipeline stages, each split over two procs, from one program.

python examples/parallel_mlp.py
"""

from __future__ import annotations

import torch

import roost
from roost.actor import ProcMesh, this_host
from roost.tensor import replicate, shard

WIDTH, HIDDEN, MICROBATCHES, STEPS, LR = 16, 64, 4, 60, 0.01


class Stage:
    """x + relu(x @ up) @ down. Each proc has some of the hidden units, and their results add up."""

    def __init__(self, procs: ProcMesh, up: torch.Tensor, down: torch.Tensor) -> None:
        self.procs = procs
        self.up = torch.nn.Parameter(shard(up, procs, tp=1).local)
        self.down = torch.nn.Parameter(shard(down, procs, tp=0).local)
        self.optimizer = torch.optim.Adam([self.up, self.down], LR)
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, inputs: roost.Tensor) -> roost.Tensor:
        x = inputs.to_mesh(self.procs)
        with self.procs.activate():
            partial = (x.requires_grad_() @ self.up).relu() @ self.down
            self.saved.append((x, partial))
            return x.detach() + partial.detach().reduce("tp")

    def backward(self, gradient: roost.Tensor) -> roost.Tensor:
        gradient = gradient.to_mesh(self.procs)
        x, partial = self.saved.pop(0)
        with self.procs.activate():
            partial.backward(gradient)
            return gradient + x.grad.reduce("tp")

    def update(self) -> None:
        with self.procs.activate():
            self.optimizer.step()
            self.optimizer.zero_grad()


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.abs()


def train_on_procs(weights: list[torch.Tensor]) -> list[float]:
    procs = this_host().spawn_procs(
        {"pp": 2, "tp": 2}, preload=["roost.tensor"], env={"OMP_NUM_THREADS": "1"}
    )
    first, last = (Stage(procs.slice(pp=n), *weights[2 * n : 2 * n + 2]) for n in range(2))
    losses = []
    for step in range(STEPS):
        inputs, targets = batch_of(step)
        # Nothing here waits, so the first stage goes on while the last has an earlier microbatch.
        outputs = [
            last.forward(first.forward(replicate(each, first.procs)))
            for each in inputs.chunk(MICROBATCHES)
        ]
        total = 0
        for output, target in zip(outputs, targets.chunk(MICROBATCHES), strict=True):
            with last.procs.activate():
                loss = (output.requires_grad_() - replicate(target)).square().mean() / MICROBATCHES
                loss.backward()
                total += loss.detach()
            first.backward(last.backward(output.grad))
        first.update()
        last.update()
        losses.append(roost.fetch_shard(total))
    return [loss.get().item() for loss in losses]


def train_here(weights: list[torch.Tensor]) -> list[float]:
    optimizer = torch.optim.Adam([each.requires_grad_() for each in weights], LR)
    losses = []
    for step in range(STEPS):
        x, targets = batch_of(step)
        for up, down in (weights[:2], weights[2:]):
            x = x + (x @ up).relu() @ down
        optimizer.zero_grad()
        (loss := (x - targets).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    weights = [torch.randn(shape) / 10 for shape in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)] * 2]
    losses = train_on_procs(weights)
    for step in range(19, STEPS, 20):
        print(f"step {step + 1}: loss {losses[step]:.4f}")
    difference = max(abs(a - b) for a, b in zip(losses, train_here(weights), strict=True))
    print(f"largest difference from one process: {difference:.1e}")
