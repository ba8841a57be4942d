"""This process's runtime: started on first use in a controller, and at birth in a proc."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from roost import _core

if TYPE_CHECKING:
    from roost.actor._context import Instance
    from roost.actor._output import OutputPrinter


class Procs(NamedTuple):
    """Names a whole mesh of procs, anywhere in the job."""

    id: int
    hosts: tuple[str, ...]
    per_host: int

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


@dataclass
class Process:
    core: _core.Runtime
    agent: _core.LocalAgent | None = None
    """Only a controller has these two."""
    output: OutputPrinter | None = None
    workers: list[_core.LocalAgent] = field(default_factory=list)
    """Those that this process has started on its own machine."""
    tokens: dict[str, _core.Token] = field(default_factory=dict)
    """Of the hosts that it has attached, by their addresses."""
    leaving: weakref.WeakSet[threading.Thread] = field(default_factory=weakref.WeakSet)
    """The threads of actors that have ended. Their finalizers may still be running there."""
    failed: bool = False
    ending: bool = False
    ended: bool = False
    forked: bool = False
    """True in the child of a fork, to which the runtime does not belong."""

    if TYPE_CHECKING:
        # A proc learns these from its first letter, before any of the user's code runs.
        controller: Proc = ...  # type: ignore[assignment]
        root: Instance = ...  # type: ignore[assignment]

    @property
    def proc(self) -> Proc:
        return Proc(self.core.mesh, self.core.rank, self.core.host)

    def await_leaving(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self.leaving.intersection(threading.enumerate()):
            thread.join(max(deadline - time.monotonic(), 0))


_lock = threading.Lock()
_process: Process | None = None


def process() -> Process:
    """Starts a host agent and makes this process a controller, unless it has a runtime."""
    if _process is None:
        with _lock:
            if _process is None:
                from roost.actor._proc import become_controller  # It uses this module.

                adopt(become_controller())
    assert _process is not None
    if _process.ended:
        raise RuntimeError("this process has shut its runtime down, and cannot start another")
    return _process


def started_process() -> Process | None:
    return _process


def rank_on_host() -> int:
    """Among the procs that this one was spawned with. It starts no runtime."""
    if _process is None:
        return 0
    return _process.core.rank % _process.root.proc_mesh._procs.per_host


def adopt(here: Process) -> None:
    global _process
    _process = here


def _forget_in_forked_child() -> None:
    global _process, _lock
    if _process is not None:
        _process.forked = True
    _process, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_forked_child)
