"""Distributed tensors on GPUs: a step of training, a reduction, a borrow, and a resharding."""

import os

import torch

import roost
from roost.actor import this_host
from roost.tensor import Weights, shard

DEVICE = "cuda" if os.environ.get("ON_GPU") else "cpu"

if __name__ == "__main__":
    procs, side, weights = this_host().spawn_procs({"gpus": 2}), roost.Stream("side"), Weights()
    whole = torch.arange(90_000.0).view(300, 300)
    with procs.activate():
        weight = torch.ones(20_000, device=DEVICE).requires_grad_()
        (weight * (procs.rank_tensor("gpus") + 1).to(DEVICE)).sum().backward()
        gradient, borrow = side.borrow(weight.grad, mutable=True)
        with borrow, side.activate():
            gradient.reduce_("gpus")
        torch.optim.SGD([weight], 1.0, foreach=False).step()
        places = roost.remote(lambda each: each.device.index).call(weight).get().values()
        columns = shard(roost.tensor.replicate(whole).to(DEVICE), gpus=0).reshard(gpus=1)
        roost.remote(weights.publish).call({"w": columns}, 1, device=DEVICE).get()
    weights.pull(pulled := {"w": torch.zeros(300, 300)})
    assert places == ([None] * 2 if DEVICE == "cpu" else [0, 1 % torch.cuda.device_count()])
    assert roost.inspect(weight, gpus=1).unique().tolist() == [-2]
    assert torch.equal(columns.fetch().get(), whole)
    assert torch.equal(pulled["w"], whole)
    print(columns.local.device.type)
