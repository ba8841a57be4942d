"""One proc of `steps.py`. It takes as many steps as it is told, under the system that is named."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import resource
import time
from collections.abc import Iterator
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from shapes import HAVE_UNUSED_PARAMETERS, SHAPES


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        torch.manual_seed(0)
        self.model, self.loss_of = SHAPES[options.shape]()
        if options.compile:
            for block in self._blocks():
                block.compile(dynamic=False)

    def plain(self) -> Iterator[None]:
        """The floor: no averaging between the replicas."""
        if self.options.ranks > 1:
            self._shard(self._mesh()["shard"])
        return self._usual_steps(self.model)

    def ddp(self) -> Iterator[None]:
        """With several ranks in a replica, this is HSDP."""
        mesh = self._mesh()
        if self.options.ranks > 1:
            self._shard(mesh)
            return self._usual_steps(self.model)
        unused = self.options.shape in HAVE_UNUSED_PARAMETERS
        wrapped = torch.nn.parallel.DistributedDataParallel(
            self.model, find_unused_parameters=unused, gradient_as_bucket_view=True
        )
        return self._usual_steps(wrapped)

    def ft(self) -> Iterator[None]:
        import roost.ft

        group = None
        if self.options.ranks > 1:
            dist.init_process_group("gloo")
            self._shard(group := dist.device_mesh.init_device_mesh("cpu", (self.options.ranks,)))
        optimizer = self._optimizer()
        shares = self.options.replicas * self.options.shares
        replica = roost.ft.Replica(
            self.model, {"optimizer": optimizer}, shares=shares, data_group=group
        )
        for step in replica.steps():
            for share in step.shares():
                share.backward(self.loss_of(self.model))
            optimizer.step()
            yield

    def torchft(self) -> Iterator[None]:
        from roost import torchft

        def load(state: dict[str, Any]) -> None:
            self.model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        def save() -> dict[str, Any]:
            return {"model": self.model.state_dict(), "optimizer": optimizer.state_dict()}

        manager = torchft.Manager(torchft.ProcessGroupGloo(), load, save, self.options.replicas)
        optimizer = torchft.Optimizer(manager, self._optimizer())
        wrapped = torchft.DistributedDataParallel(manager, self.model, gradient_as_bucket_view=True)
        return self._usual_steps(wrapped, optimizer)

    def _optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-5)

    def _usual_steps(self, model: Any, optimizer: Any = None) -> Iterator[None]:
        optimizer, shares = optimizer or self._optimizer(), self.options.shares
        while True:
            optimizer.zero_grad()
            for is_last in [False] * (shares - 1) + [True]:
                if hasattr(model, "set_requires_all_reduce"):
                    model.set_requires_all_reduce(is_last)
                is_held_back = not is_last and hasattr(model, "no_sync")
                with model.no_sync() if is_held_back else contextlib.nullcontext():
                    torch.autograd.backward(self.loss_of(model))
            optimizer.step()
            yield

    def _mesh(self) -> Any:
        shape, store = (self.options.replicas, self.options.ranks), self.options.folder / "store"
        rank, size = int(os.environ["RANK"]), shape[0] * shape[1]
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
        return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard"))

    def _blocks(self) -> list[Any]:
        lists = [[*each] for each in self.model.modules() if isinstance(each, torch.nn.ModuleList)]
        return max(lists, key=len)

    def _shard(self, mesh: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        for module in (*self._blocks(), self.model):
            fully_shard(module, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("system", choices=["plain", "ddp", "ft", "torchft"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    for name in ("replicas", "ranks", "shares", "compile"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    steps = getattr(Trainer(options), options.system)()
    with Client(str(options.folder / "socket")) as parent, contextlib.suppress(EOFError):
        while True:
            count, start = parent.recv(), time.perf_counter()
            for _ in itertools.islice(steps, count):
                pass
            seconds = time.perf_counter() - start
            parent.send((seconds / count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


if __name__ == "__main__":
    main()
