"""This process's runtime: started on first use in a controller, and at birth in a proc."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from roost import _core
from roost.actor._context import running_actor
from roost.actor._waiting import run_meanwhile

_CREDIT_TIMEOUT_SECONDS = 600


class Procs(NamedTuple):
    """Names a whole mesh of procs, anywhere in the job."""

    id: int
    hosts: tuple[str, ...]
    per_host: int

    def destination(self, ranks: Sequence[int], mailbox: int) -> _core.Destination:
        return _core.Destination(self.id, self.hosts, self.per_host, ranks, mailbox)


@dataclass
class Process:
    core: _core.Runtime
    root: int
    """Owns the meshes that are spawned outside any actor."""
    agent: _core.LocalAgent | None = None
    ending: bool = False

    @property
    def procs(self) -> Procs:
        # Only this proc's own rank is ever looked up, so one host stands for all.
        return Procs(self.core.mesh, (self.core.host,), self.core.rank + 1)

    @property
    def owner(self) -> int:
        return running_actor.get() or self.root

    def wait_for_credit(self, to: _core.Destination, name: str) -> None:
        deadline = time.monotonic() + _CREDIT_TIMEOUT_SECONDS
        while not self.core.wait_for_credit(to, 0.1):
            run_meanwhile()
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"{name} has had a full mailbox for {_CREDIT_TIMEOUT_SECONDS} s; "
                    "it may be stuck, or waiting for this sender"
                )


_lock = threading.Lock()
_process: Process | None = None


def make_recipe(command: Sequence[str], environment: Mapping[str, str]) -> _core.Recipe:
    variables = [os.fsencode(f"{name}={value}") for name, value in sorted(environment.items())]
    return _core.Recipe([os.fsencode(word) for word in command], variables, bytes(Path.cwd()))


def process() -> Process:
    """Starts a host agent and makes this process a controller, unless it has a runtime."""
    if _process is None:
        with _lock:
            if _process is None:
                _become_controller()
    assert _process is not None
    return _process


def adopt(core: _core.Runtime, agent: _core.LocalAgent | None = None) -> Process:
    global _process
    _process = Process(core, core.open_port(), agent)
    return _process


def _become_controller() -> None:
    from roost.actor._proc import serve_in_background  # It runs actors, which use this module.

    token = _core.Token.generate()
    program = Path(_core.__file__).with_name("roost-host")
    agent = _core.start_agent(make_recipe([str(program)], os.environ), token)
    serve_in_background(adopt(_core.start_controller(agent, token), agent))
    atexit.register(shut_down)


def shut_down() -> None:
    """In a controller: returns once every process of the job has ended."""
    if _process is not None and _process.agent is not None:
        _process.ending = True
        _process.agent.stop()


def _forget_in_forked_child() -> None:
    global _process, _lock
    _process, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_forked_child)
