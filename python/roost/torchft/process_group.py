"""Process groups: one that goes through a Manager, and those that can be built anew."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore, Work

from roost._common.addresses import split_address
from roost.torchft._reduction import Reduction
from roost.torchft.manager import Manager

__all__ = [
    "ManagedProcessGroup",
    "ProcessGroup",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupXCCL",
]


class ProcessGroup(dist.ProcessGroup):
    """The base of this module's process groups."""

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._name: str | None = None

    def register(self, name: str) -> dist.ProcessGroup:
        """Makes this very object known to torch.distributed, as functional collectives need."""
        backend = f"{self.getBackendName()}_{name}"
        dist.Backend.register_backend(backend, lambda *_: self, devices=["cpu", "cuda"])
        group: dist.ProcessGroup = dist.new_group([dist.get_rank()], backend=backend)
        return group

    def shutdown(self) -> None:
        """`destroy_process_group` calls this."""

    # Torch's own keep the name in a native backend, which this lacks.
    @property
    def group_name(self) -> Any:
        if self._name is None:
            raise RuntimeError("this process group has no name until it is registered")
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getBackendName(self) -> str:
        return "torchft"


class ManagedProcessGroup(ProcessGroup):
    """Its all-reduce is the Manager's, and it has no other collective."""

    def __init__(self, manager: Manager) -> None:
        super().__init__()
        self._manager = manager

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = dist.ReduceOp.SUM) -> Work:  # type: ignore[override]
        if len(tensors) != 1:
            raise ValueError(f"a managed all-reduce takes one tensor, not {len(tensors)}")
        reduction = Reduction(tensors[0], getattr(opts, "reduceOp", opts), quantized=False)
        return self._manager._group.reduce(reduction, tensors)

    def size(self) -> int:
        return self._manager.num_participants()


def _forwarded(name: str) -> Any:
    def collective(self: _Rebuildable, *args: Any, **kwargs: Any) -> Any:
        if self._backend is None:
            raise RuntimeError(
                "this process group is empty until its configure is called, which a Manager does "
                "not do; between a job's groups, use Manager.allreduce or ManagedProcessGroup"
            )
        return getattr(self._backend, name)(*args, **kwargs)

    return collective


class _Rebuildable(ProcessGroup):
    """One of torch's backends, for a program that calls `configure` itself."""

    _BACKEND: str

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__()
        self._timeout = timeout
        self._backend: Any = None
        self._error: Exception | None = None

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """`store_addr` is HOST:PORT/PREFIX, with a prefix that has not been used before."""
        self.abort()
        address, _, prefix = store_addr.partition("/")
        store = TCPStore(*split_address(address), timeout=self._timeout, wait_for_workers=False)
        self._backend = self._build(PrefixStore(prefix, store), rank, world_size)
        self._error = None

    def abort(self) -> None:
        if self._backend is not None:
            self._backend.abort()
            self._backend, self._error = None, RuntimeError("the process group was aborted")

    def shutdown(self) -> None:
        self._backend = None

    def errored(self) -> Exception | None:
        return self._error

    def rank(self) -> int:
        return 0 if self._backend is None else int(self._backend.rank())

    def size(self) -> int:
        return 1 if self._backend is None else int(self._backend.size())

    def getBackendName(self) -> str:
        return f"torchft-{self._BACKEND.lower()}"

    def _build(self, store: Store, rank: int, size: int) -> Any:
        backend = self._backend_class()
        options = backend.Options()
        options._timeout = self._timeout
        return backend(store, rank, size, options)

    def _backend_class(self) -> Any:
        backend: Callable[..., Any] | None = getattr(dist, f"ProcessGroup{self._BACKEND}", None)
        if backend is None:
            raise RuntimeError(f"this build of torch has no {self._BACKEND}")
        return backend

    allgather = _forwarded("allgather")
    allreduce = _forwarded("allreduce")
    allreduce_coalesced = _forwarded("allreduce_coalesced")
    alltoall_base = _forwarded("alltoall_base")
    barrier = _forwarded("barrier")
    broadcast = _forwarded("broadcast")
    recv = _forwarded("recv")
    reduce_scatter = _forwarded("reduce_scatter")
    send = _forwarded("send")


class ProcessGroupGloo(_Rebuildable):
    """Torch's Gloo backend, which `configure` builds anew. A Manager does not use it."""

    _BACKEND = "Gloo"

    def reduce_scatter(self, *args: Any, **kwargs: Any) -> Work:
        raise RuntimeError("ProcessGroupGloo does not support reduce_scatter")

    def _build(self, store: Store, rank: int, size: int) -> Any:
        return self._backend_class()(store, rank, size, self._timeout)


class ProcessGroupNCCL(_Rebuildable):
    """Torch's NCCL backend, which `configure` builds anew. A Manager does not use it."""

    _BACKEND = "NCCL"


class ProcessGroupXCCL(_Rebuildable):
    """Torch's XCCL backend, which `configure` builds anew. A Manager does not use it."""

    _BACKEND = "XCCL"


# TorchFT runs these in a subprocess in order to abort them. A Manager's own links need none.
ProcessGroupBabyGloo = ProcessGroupGloo
ProcessGroupBabyNCCL = ProcessGroupNCCL
ProcessGroupBabyXCCL = ProcessGroupXCCL
