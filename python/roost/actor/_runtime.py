"""This process's runtime. A controller starts it on first use, and a proc at its birth."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from roost import _core
from roost.actor._output import OutputPrinter


class Procs(NamedTuple):
    """Names a whole mesh of procs, anywhere in the job."""

    id: int
    hosts: tuple[str, ...]
    per_host: int

    @property
    def size(self) -> int:
        return len(self.hosts) * self.per_host

    def destination(self, ranks: Sequence[int], mailbox: int) -> _core.Destination:
        return _core.Destination(self.id, self.hosts, self.per_host, ranks, mailbox)


class Proc(NamedTuple):
    """Names one proc, anywhere in the job."""

    mesh: int
    rank: int
    host: str

    def destination(self, mailbox: int) -> _core.Destination:
        # Only this rank is ever looked up, so one host stands for all.
        return _core.Destination(self.mesh, [self.host], self.rank + 1, [self.rank], mailbox)


class ActorState:
    """What messaging needs to know of a running actor. Users see its subclass, Instance."""

    _id: int
    _exclusive_message: _core.Delivery | None
    """The message that the actor must finish before it takes another."""

    @property
    def actor_id(self) -> str:
        raise NotImplementedError


@dataclass
class Process:
    """This process's part in the job."""

    core: _core.Runtime
    agent: _core.LocalAgent | None = None
    """The host agent that it has started. Only a controller has this and `output`."""
    output: OutputPrinter | None = None
    workers: list[_core.LocalAgent] = field(default_factory=list)
    """The workers that it has started on its own machine."""
    tokens: dict[str, _core.Token] = field(default_factory=dict)
    """The tokens of the hosts that it has attached, by their addresses."""
    exiting_threads: weakref.WeakSet[threading.Thread] = field(default_factory=weakref.WeakSet)
    """The threads of actors that have ended. Their finalizers may still be running there."""
    procs_per_host: int = 1
    failed: bool = False
    """True once the process is exiting because of a failure."""
    ended: bool = False
    """True once a controller has shut its job down."""
    forked: bool = False
    """True in the child of a fork, to which the runtime does not belong."""

    if TYPE_CHECKING:
        # A proc learns these from its first message, before any of the user's code runs.
        controller: Proc = ...  # type: ignore[assignment]
        root: ActorState = ...  # type: ignore[assignment]

    @property
    def proc(self) -> Proc:
        return Proc(self.core.mesh, self.core.rank, self.core.host)

    def join_exiting_threads(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self.exiting_threads.intersection(threading.enumerate()):
            thread.join(max(deadline - time.monotonic(), 0))


_lock = threading.Lock()
_process: Process | None = None
_become_controller: Callable[[], Process]

running: ContextVar[tuple[ActorState, _core.Delivery] | None] = ContextVar("running", default=None)
"""The actor that the running code belongs to, and the message that it is handling."""


def start_controller_with(start: Callable[[], Process]) -> None:
    """Says how `process` starts a controller. That needs the layers above this module."""
    global _become_controller
    _become_controller = start


def running_actor_id() -> int:
    current = running.get()
    return _core.ROOT_ACTOR if current is None else current[0]._id


def process() -> Process:
    """Gives this process's runtime.

    If there is none, it starts a host agent and becomes a controller.
    """
    if _process is None:
        with _lock:
            if _process is None:
                set_process(_become_controller())
    assert _process is not None
    if _process.ended:
        raise RuntimeError("this process has shut its runtime down, and cannot start another")
    return _process


def started_process() -> Process | None:
    """Gives this process's runtime if it has one, and starts none."""
    return _process


def rank_on_host() -> int:
    """Gives this proc's number among those that were spawned with it on its host."""
    return 0 if _process is None else _process.core.rank % _process.procs_per_host


def set_process(here: Process) -> None:
    global _process
    _process = here


def _forget_in_forked_child() -> None:
    global _process, _lock
    if _process is not None:
        _process.forked = True
    _process, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_forked_child)
