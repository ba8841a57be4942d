"""What a launcher hands to the `roost.ft.Replica` in its process, and what stands in for one."""

from __future__ import annotations

import ctypes
import functools
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from roost import _core
from roost._common.addresses import lighthouse_address, own_address_towards
from roost._common.stderr import warn
from roost._common.tokens import user_token
from roost._run.algorithms import DiLoCo
from roost._run.events import Event, Position, remark_on
from roost._run.store import FolderStore, Store

Broadcast = Callable[[Any], Any]
"""Gives every rank of a replica the argument of rank 0."""


class Dismissed(_core.RoostError):
    """The lighthouse has put this replica out of the job."""

    def __init__(self, reason: _core.Reason, message: str, detail: str = "") -> None:
        super().__init__(message)
        self._reason = reason
        self._detail = detail


def cause_of(reason: _core.Reason, detail: str) -> str:
    return ": ".join(filter(None, [_core.describe(reason), detail]))


class BrokenCollective(_core.RoostError):
    """A drill has broken this all-reduce."""


class JobOver(SystemExit):
    """Ends a replica that came after the job's end, before it can overwrite any result."""


class Left(SystemExit):
    """Ends a replica that was asked to leave."""


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often a job writes checkpoints. It resumes from the newest whole one there."""

    folder: str | os.PathLike[str]
    """A folder that all replicas see."""
    every: int = 100
    """The steps between checkpoints; 0 is none."""
    keep: int = 3
    """How many of the newest are kept."""
    any_platform: bool = False
    """Resumes also from another torch, GPU or instruction set, which changes the bits."""

    def __post_init__(self) -> None:
        if not all(isinstance(number, int) for number in (self.every, self.keep)):
            raise ValueError("every and keep must be whole numbers")
        if self.every < 0 or self.keep < 1:
            raise ValueError("every must not be negative, and keep must be at least 1")


@dataclass(frozen=True)
class Rerun:
    """Makes one replica repeat a run, with the shares that each of its steps had."""

    run_id: str
    last_step: int
    shares: Mapping[int, Collection[int]]
    results: Mapping[tuple[int, int], Sequence[object]]
    """Of calls of once, which are not made again: they might save over the run's own files."""


@dataclass(frozen=True)
class Directions:
    """What the launcher's flags say of the training loop."""

    batch: str | None = None
    sync: DiLoCo | str | None = None
    checkpoints: Checkpoints | None = None
    must_resume: bool = False
    """An earlier launch of the run has trained, so even a start from step 0 is a resume."""
    hash_every: int = 100
    rerun: Rerun | None = None


@dataclass(eq=False)
class Membership:
    token: _core.Token
    report: Callable[[Event], None]
    run_id: str | None = None
    flush_reports: Callable[[], None] = lambda: None
    lighthouse_file: Path | None = None
    """Holds the address of the current lighthouse, unless there is the next field."""
    lighthouse_address: str = ""
    listen: str = "tcp://127.0.0.1:0"
    link_timeout: float = 10
    replicas: int = 1
    replica: int = 0
    incarnation: int = 1
    ranks: int | None = None
    directions: Directions = field(default_factory=Directions)
    store: Store | None = None
    """The run's, under a launcher."""
    fetch_checkpoints: Callable[[], None] = lambda: None
    """Before a resume: waits for replicas that may still be writing a checkpoint."""
    is_to_write: Callable[[int, bool], bool] = lambda step, leads: leads
    """Whether a replica that has left writes that step's checkpoint. It may wait to know."""
    stack_file: TextIO | None = None
    """Gets the stack of a trainer that hangs."""
    supervised: bool = False
    standalone: bool = False
    lighthouse: _core.Lighthouse | None = None
    """Only for a replica that is alone."""

    # Set by the Replica.
    participant: _core.Participant | None = None
    position: Position | None = None
    asked_to_leave: bool = False
    defers_leaving: bool = False
    """The Replica passes the wish on itself, when its state has been compared."""
    leads_at_end: bool | None = None
    """What `step.leader` gave after the loop, if the script has asked."""
    before_finishing: Callable[[], None] = lambda: None
    breaks_next_collective: bool = False

    def __post_init__(self) -> None:
        _live.add(self)

    def ask_to_leave(self) -> None:
        self.asked_to_leave = True
        if self.participant is not None and not self.defers_leaving:
            self.participant.ask_to_leave()


_live: weakref.WeakSet[Membership] = weakref.WeakSet()
_granted: Membership | None = None
_is_unwanted = False


def grant(membership: Membership) -> None:
    global _granted
    _granted = membership
    if _is_unwanted:
        membership.ask_to_leave()


def revoke() -> None:
    global _granted
    _granted = None


def ask_granted_to_leave() -> None:
    """Any thread, also before the grant."""
    global _is_unwanted
    _is_unwanted = True
    if _granted is not None:
        _granted.ask_to_leave()


def granted() -> Membership | None:
    return _granted


def new_run_id() -> str:
    return secrets.token_hex(8)


def at_lighthouse(address: str, replica: int, broadcast: Broadcast) -> Membership:
    """For a replica that somebody else starts and restarts."""
    resolved = lighthouse_address(address)
    replica, incarnation = broadcast((replica, time.time_ns()))
    return Membership(
        _core.Token(user_token()),
        _print_remark,
        lighthouse_address=resolved,
        listen=own_address_towards(resolved),
        replica=replica,
        incarnation=incarnation,
        stack_file=sys.__stderr__,
        standalone=True,
    )


def alone(rank: int, ranks: int, broadcast: Broadcast) -> Membership:
    """A job of one, with its lighthouse in rank 0's process, so that it runs the same code."""
    membership = Membership(_core.Token(broadcast(secrets.token_bytes(32))), _print_remark)
    if ranks > int(os.environ.get("LOCAL_WORLD_SIZE", ranks)):
        master = os.environ.get("MASTER_ADDR", socket.gethostname())
        membership.listen = own_address_towards(lighthouse_address(master))
    if rank == 0:
        view_store = Path(tempfile.mkdtemp(prefix="roost-"))
        weakref.finalize(membership, _remove, view_store, os.getpid())
        membership.lighthouse = start_lighthouse(FolderStore(view_store), "", membership.token)
        membership.lighthouse_address = membership.lighthouse.address
    return membership


def start_lighthouse(
    store: Store,
    key: str,
    token: _core.Token,
    *,
    address: str = "",
    replicas: int = 1,
    min_replicas: int = 1,
    start_timeout: float = 60,
    silence_timeout: float = 5,
    hang_timeout: float = 300,
    isolation_timeout: float = 0,
) -> _core.Lighthouse:
    """It keeps its views under that key."""
    timeouts = (start_timeout, silence_timeout, hang_timeout, isolation_timeout)
    views: object = types.SimpleNamespace(
        load=functools.partial(store.load, key),
        compare_and_swap=functools.partial(store.compare_and_swap, key),
    )
    if isinstance(store, FolderStore):  # Its thread then needs no GIL, which a trainer may hold.
        views = bytes(store.read(key))
    return _core.Lighthouse(views, address, token, replicas, min_replicas, *timeouts)


def _print_remark(event: Event) -> None:
    if (remark := remark_on(event)) is not None:
        warn(remark)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _leak_in_forked_child() -> None:
    """The child shares the parent's sockets, and would disable them by cleaning up."""
    for membership in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(membership))


os.register_at_fork(after_in_child=_leak_in_forked_child)
