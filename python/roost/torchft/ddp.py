"""Torch's DistributedDataParallel, averaging between groups."""

# DDP checks a hook's annotations as objects, so they must not be postponed here.

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket, Work
from torch.futures import Future

from roost.torchft._reduction import Reduction
from roost.torchft._work import finished
from roost.torchft.manager import Manager
from roost.torchft.process_group import ProcessGroup

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """It broadcasts neither weights nor buffers; healing makes them equal."""

    def __init__(self, manager: Manager, module: torch.nn.Module, **kwargs: Any) -> None:
        # Otherwise DDP would reorder its buckets after a step, and a joiner's would not match.
        kwargs["find_unused_parameters"] = True
        super().__init__(module, process_group=_Alone(manager), **kwargs)
        self.register_comm_hook(manager, _average)


def _average(manager: Manager, bucket: GradBucket) -> Future[torch.Tensor]:
    return manager.allreduce(bucket.buffer()).get_future()


class _Alone(ProcessGroup):
    """What DDP does besides averaging stays in this process, with one exception."""

    def __init__(self, manager: Manager) -> None:
        super().__init__()
        self._manager = manager

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        """Of which parameters were used. A gradient must be None in every group or in none."""
        (used,) = tensors
        reduction = Reduction(used, dist.ReduceOp.SUM, quantized=False)
        return self._manager._group.reduce(reduction, tensors, counts_all=True)

    def broadcast(self, tensors: list[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return finished(tensors)

    def allgather(  # type: ignore[override]
        self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], opts: Any = None
    ) -> Work:
        for (output,), given in zip(outputs, inputs, strict=True):
            output.copy_(given)
        return finished(outputs)
