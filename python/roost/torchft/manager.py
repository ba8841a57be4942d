"""The Manager, through which a training loop takes part in a job."""

from __future__ import annotations

import enum
import os
import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import Work
from torch.distributed import ReduceOp
from torch.futures import Future

from roost._common.addresses import split_address
from roost._run.membership import granted
from roost.torchft import _environment
from roost.torchft._group import Group
from roost.torchft._healing import GroupState, Load, Save
from roost.torchft._member import Member, join_at
from roost.torchft._quorum import ExceptionWithTraceback
from roost.torchft._reduction import Reduction
from roost.torchft._store import Ranks
from roost.torchft._work import guarded

__all__ = ["ExceptionWithTraceback", "Manager", "WorldSizeMode"]

T = TypeVar("T")

_MINUTE = timedelta(seconds=60)


class WorldSizeMode(enum.Enum):
    """Which groups count in a step's average."""

    DYNAMIC = 0
    """Every group that is up to date counts."""
    FIXED_WITH_SPARES = 1
    """The first `min_replica_size` by name count. The others only apply the update."""


class Manager:
    """One rank of one group. It joins the job at the first `start_quorum`.

    Roost has its own links and heartbeats, so `pg`, `port`, `hostname`, `heartbeat_interval` and
    `checkpoint_transport` have no effect.
    """

    def __init__(
        self,
        pg: object,
        load_state_dict: Load | None,
        state_dict: Save | None,
        min_replica_size: int,
        use_async_quorum: bool = True,
        timeout: timedelta = _MINUTE,
        quorum_timeout: timedelta = _MINUTE,
        connect_timeout: timedelta = _MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str | None = None,
        heartbeat_interval: timedelta = timedelta(milliseconds=100),
        checkpoint_transport: object = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
    ) -> None:
        # TorchTitan reads this attribute.
        self._timeout = _environment.duration("TORCHFT_TIMEOUT_SEC", timeout)
        self._quorum_timeout = _environment.duration("TORCHFT_QUORUM_TIMEOUT_SEC", quorum_timeout)
        connect_timeout = _environment.duration("TORCHFT_CONNECT_TIMEOUT_SEC", connect_timeout)
        self._quorum_tries = 1 + _environment.number("TORCHFT_QUORUM_RETRIES", quorum_retries)
        self._use_async_quorum = use_async_quorum
        self._max_retries = max_retries
        self._failures = 0

        address = lighthouse_addr or os.environ.get("TORCHFT_LIGHTHOUSE", "")
        if granted() is None:
            if not address:
                raise ValueError("give lighthouse_addr, set TORCHFT_LIGHTHOUSE, or use `roost run`")
            split_address(address)
        name = replica_id or "unnamed"
        ranks = Ranks(rank, world_size, store_addr, store_port, timeout=connect_timeout)
        mode = WorldSizeMode(world_size_mode)
        state = GroupState(defers=use_async_quorum, init_sync=init_sync, timeout=self._timeout)

        def join() -> Member:
            settings = {
                "the interface": "torchft.Manager",
                "the number of procs in a replica": ranks.size,
                "min_replica_size": min_replica_size,
                "use_async_quorum": use_async_quorum,
                "world_size_mode": mode.name,
                "the set of state keys": sorted(state.callbacks),
            }
            return Member(
                granted() or join_at(address, ranks),
                state.for_session(),
                ranks,
                settings,
                name=name,
                timeout=connect_timeout,
                striped=state.is_alike,
                progress=state.step,
            )

        most = min_replica_size if mode is WorldSizeMode.FIXED_WITH_SPARES else None
        self._state = state
        self._group = Group(state, join, min_replica_size, most)
        if load_state_dict is not None and state_dict is not None:
            self.register_state_dict_fn("default", load_state_dict, state_dict)

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Begins a step, on every rank. It waits only while a group joins, or there are too few."""
        if shrink_only or not allow_heal:
            warnings.warn(
                "shrink_only and allow_heal have no effect: a group that comes always heals",
                stacklevel=2,
            )
        self._group.start((timeout or self._quorum_timeout) * self._quorum_tries)

    def wait_quorum(self) -> None:
        """Fixes who takes part in this step."""
        if not self._group.has_quorum:
            raise RuntimeError("call start_quorum first")
        self._group.quorum()

    def allreduce(
        self, tensor: torch.Tensor, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG
    ) -> Work:
        """Reduces in place. A fault is not raised but recorded, and leaves the tensor undefined."""
        return self._group.reduce(Reduction(tensor, reduce_op, should_quantize), tensor)

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        """Whether to apply this step's update. All ranks of all groups get the same answer."""
        if self._group.decide():
            self._failures = 0
            return True
        self._failures += 1
        if self._max_retries is not None and self._failures > self._max_retries:
            raise RuntimeError(
                f"should_commit failed {self._failures} times in a row, "
                f"exceeding max_retries={self._max_retries}"
            ) from self.errored()
        return False

    def report_error(self, e: BaseException) -> None:
        """Makes this step fail for all groups."""
        self._group.step.fail(e)

    def errored(self) -> ExceptionWithTraceback | None:
        """Returns this rank's first error since `start_quorum`."""
        return self._group.step.error

    def wrap_future(
        self, fut: Future[T], default: T, timeout: timedelta | None = None
    ) -> Future[T]:
        """If the future fails or is late, this fails the step and gives the default."""
        return guarded(fut, default, timeout or self._timeout, self._group.step.fail)

    def register_state_dict_fn(self, key: str, load_state_dict: Load, state_dict: Save) -> None:
        """Adds a part of the state that a joining group gets from the others."""
        if key in self._state.callbacks:
            raise ValueError(f"the state key {key!r} is registered already")
        self._state.callbacks[key] = (load_state_dict, state_dict)

    def set_state_dict_fns(self, load_state_dict: Load, state_dict: Save) -> None:
        """The older form of `register_state_dict_fn`."""
        self.register_state_dict_fn("set_state_dict_fns", load_state_dict, state_dict)

    def disallow_state_dict_read(self) -> None:
        """Holds back the save callbacks, unless this thread itself calls `start_quorum`."""
        self._state.lock.close()

    def allow_state_dict_read(self) -> None:
        """Lets the save callbacks run again."""
        self._state.lock.open()

    def current_step(self) -> int:
        """Returns the number of committed steps."""
        return self._state.step

    def batches_committed(self) -> int:
        """Returns the sum, over the committed steps, of the groups that counted in each."""
        return self._state.batches

    def state_dict(self) -> dict[str, int]:
        """Returns the Manager's own counters, for a checkpoint."""
        return {"step": self._state.step, "batches_committed": self._state.batches}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Call it before the first `start_quorum`: the job starts from the furthest group."""
        self._state.step = int(state_dict["step"])
        self._state.batches = int(state_dict["batches_committed"])

    def num_participants(self) -> int:
        """Returns how many groups count in this step."""
        return len(self._counted())

    def participating_rank(self) -> int | None:
        """Returns this group's place among those. It is None for a spare, or one that heals."""
        counted, replica = self._counted(), self._group.replica
        return counted.index(replica) if replica in counted else None

    def is_participating(self) -> bool:
        """Returns whether this group counts in this step."""
        return self.participating_rank() is not None

    def shutdown(self, wait: bool = True) -> None:
        """Leaves the job: as finished, unless an exception is on its way or ended the program."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        is_exit = isinstance(error, SystemExit) and not error.code
        self._group.close(finished=error is None or is_exit)

    def _counted(self) -> list[int]:
        return self._group.quorum().counted if self._group.has_quorum else []
