"""One replica of the training benchmarks: the same model and step under each system.

A step sleeps for 100 ms, as it would while a GPU works: a third in the forward pass and the rest
in the backward pass, layer by layer. The gradients, the optimizer and all transfers are real.
Each system yields, after each step, the number of shares that are in the weights.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

LAYERS = 4


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, seconds: float) -> torch.Tensor:
        context.seconds = seconds
        time.sleep(seconds / 3)
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(context.seconds * 2 / 3)
        return gradients[0], None


class Model(torch.nn.Module):
    def __init__(self, width: int, seconds: float) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(LAYERS))
        self._seconds = seconds

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            values = Sleep.apply(layer(values), self._seconds / LAYERS)  # type: ignore[no-untyped-call]
        return values.square().mean()


class Trainer:
    def __init__(self, options: argparse.Namespace, number: int) -> None:
        self.options = options
        self.number = number
        self.model = Model(options.width, options.seconds / options.shares_each)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.inputs = torch.ones(1, options.width)
        # Stands for the rest of a large state, which is healed and saved but costs a step nothing.
        self.ballast = {str(index): torch.ones(1 << 24) for index in range(options.ballast // 64)}

    def local(self) -> Iterator[int]:
        """The floor: no averaging at all."""
        return self._plain(self.model)

    def ddp(self) -> Iterator[int]:
        store = f"file://{self.options.folder}/store-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        dist.init_process_group("gloo", store, rank=self.number, world_size=self.options.replicas)
        return self._plain(torch.nn.parallel.DistributedDataParallel(self.model))

    def torchrun(self) -> Iterator[int]:
        checkpoint, before = self.options.folder / "checkpoint.pt", 0
        if checkpoint.exists():
            weights, self.ballast, before = torch.load(checkpoint)
            self.model.load_state_dict(weights)
        for step, shares in enumerate(self.ddp(), 1):
            if self.number == 0 and step % self.options.checkpoint_every == 0:
                draft = checkpoint.with_suffix(".draft")
                torch.save((self.model.state_dict(), self.ballast, before + shares), draft)
                draft.replace(checkpoint)
            yield before + shares

    def torchft(self) -> Iterator[int]:
        import torchft

        def load(state: dict[str, Any]) -> None:
            self.model.load_state_dict(state["model"])
            self.ballast = state["ballast"]

        store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # type: ignore[attr-defined]
        tuned = {"heartbeat_interval": timedelta(milliseconds=50)} if self.options.tuned else {}
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(timedelta(seconds=self.options.gloo_timeout)),
            load,
            lambda: {"model": self.model.state_dict(), "ballast": self.ballast},
            min_replica_size=1,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            hostname="127.0.0.1",
            replica_id=str(self.number),
            **tuned,
        )
        # Its DistributedDataParallel fails an assertion when a peer dies. This overlaps too.
        transfers: list[Any] = []
        for parameter in self.model.parameters():
            parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                lambda each: transfers.append(manager.allreduce(each.grad))
            )
        while True:
            manager.start_quorum()
            self.optimizer.zero_grad()
            self.model(self.inputs).backward()
            while transfers:
                transfers.pop(0).wait()
            if manager.should_commit():
                self.optimizer.step()
                if manager.is_participating():
                    yield manager.batches_committed()

    def roost(self) -> Iterator[int]:
        import roost.ft

        done = {"shares": 0}
        state = {"optimizer": self.optimizer, "ballast": self.ballast, "done": done}
        shares = self.options.replicas * self.options.shares_each
        for step in roost.ft.Replica(self.model, state, shares=shares).steps():
            for share in step.shares():
                share.backward(self.model(self.inputs))
            self.optimizer.step()
            done["shares"] += len(step.committed)
            if not step.replaying:
                yield done["shares"]

    def _plain(self, model: torch.nn.Module) -> Iterator[int]:
        for step in itertools.count(1):
            self.optimizer.zero_grad()
            model(self.inputs).backward()
            self.optimizer.step()
            yield step * self.options.replicas


def wait_while(gate: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        gate.rename(reached := gate.with_suffix(".reached"))
        while reached.exists():
            time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("system", choices=["local", "ddp", "torchrun", "torchft", "roost"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--shares-each", type=int, default=1)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--ballast", type=int, default=0, help="MiB")
    parser.add_argument("--checkpoint-every", type=int, default=10, help="under torchrun")
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--gloo-timeout", type=float, default=60, help="under torchft")
    options = parser.parse_args()
    torch.set_num_threads(1)
    number = int(os.environ["RANK" if options.system == "torchrun" else "REPLICA_GROUP_ID"])
    with (options.folder / f"pids-{number}").open("a") as log:
        print(os.getpid(), file=log)

    # The gates keep a restart's own work out of both the kill's figure and the healing's.
    wait_while(options.folder / "start")
    trainer = Trainer(options, number)
    wait_while(options.folder / "join")
    with (options.folder / f"steps-{number}").open("a", buffering=1) as log:
        for shares in getattr(trainer, options.system)():
            log.write(f"{time.time()} {os.getpid()} {shares}\n")


if __name__ == "__main__":
    main()
