"""One proc of `llama_steps.py`. It trains as `roost train` does, under the system that is named."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

import roost.ft
from roost._common.nccl import choose_nccl_interface, pose_as_own_host, shares_gpus
from roost.train._models.build import blocks_of, flops_per_token
from roost.train._models.presets import PRESETS
from roost.train._training.device import autocast_type, choose_device, peak_flops

Loss = Callable[[Any], torch.Tensor]


def usual_steps(model: Any, loss_of: Loss, shares: int, total: int) -> Iterator[None]:
    """Without Roost. Each of these yields where the step's gradient is complete."""
    for _ in range(total):
        model.zero_grad()
        for share in range(shares):
            if hasattr(model, "set_requires_all_reduce"):
                model.set_requires_all_reduce(share == shares - 1)
            is_held_back = share < shares - 1 and hasattr(model, "no_sync")
            with model.no_sync() if is_held_back else contextlib.nullcontext():
                torch.autograd.backward(loss_of(model) / shares)
        yield


def roost_steps(replica: roost.ft.Replica, model: Any, loss_of: Loss, total: int) -> Iterator[None]:
    for step in replica.steps(total):
        for share in step.shares():
            share.backward(loss_of(model))
        yield


def shard(model: Any, mesh: Any, half: torch.dtype | None) -> None:
    policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
    for module in (*reversed(blocks_of(model)), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def memory_in_use(device: torch.device, procs_on_it: int) -> int:
    """The driver's count, since torch's lacks Roost's and NCCL's. Caches keep it at its peak."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) // procs_on_it


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("system", "kernels", "model", "folder"):
        parser.add_argument(name)
    for name in ("replicas", "ranks", "shares", "sequences", "length", "steps"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    rank = int(os.environ.get("ROOST_REPLICA", 0)) * given.ranks + int(os.environ["RANK"])
    procs = given.replicas * given.ranks
    procs_on_gpu = procs if shares_gpus() else 1
    device, _ = choose_device("auto", given.kernels == "deterministic")
    half, on_gpu = autocast_type("auto", device), device.type == "cuda"
    values = dict(PRESETS[given.model])
    values["vocab_size"] = max(values["vocab_size"], 256)
    config = LlamaConfig(**values)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()  # type: ignore[no-untyped-call]
    flops = flops_per_token(model, given.length)
    backend, mesh = "nccl" if on_gpu else "gloo", None
    if given.system == "ddp":
        choose_nccl_interface("lo")
        pose_as_own_host()
        store = Path(given.folder, "store").as_uri()
        dist.init_process_group(backend, store, rank=rank, world_size=procs)
    elif given.ranks > 1:
        dist.init_process_group(backend)
    if given.ranks > 1:
        shape = (given.replicas, given.ranks) if given.system == "ddp" else (given.ranks,)
        names = ("copy", "shard")[-len(shape) :]
        shard(model, mesh := init_device_mesh(device.type, shape, mesh_dim_names=names), half)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=on_gpu or None)
    batch = torch.randint(config.vocab_size, (given.sequences, given.length + 1), device=device)

    def loss_of(model: Any) -> torch.Tensor:
        with torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False):
            logits = model(input_ids=batch[:, :-1], use_cache=False).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    if given.system == "roost":
        state = {"optimizer": optimizer}
        shares = given.shares * given.replicas
        replica = roost.ft.Replica(model, state, shares=shares, data_group=mesh)
        steps = roost_steps(replica, model, loss_of, given.steps)
    elif given.system == "ddp" and mesh is None:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        steps = usual_steps(wrapped, loss_of, given.shares, given.steps)
    else:
        steps = usual_steps(model, loss_of, given.shares, given.steps)

    peak = peak_flops(device, half, None)
    # The share of a GPU's peak that a step of one second would use.
    load = peak and flops * given.shares * given.sequences * given.length * procs_on_gpu / peak
    for _ in steps:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        if rank == 0:  # At once, so that a run that is cut off still counts.
            end, memory = time.perf_counter(), memory_in_use(device, procs_on_gpu)
            with Path(given.folder, "steps").open("a") as lines:
                print(json.dumps({"end": end, "memory": memory, "load": load}), file=lines)
    if given.system == "ddp":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
