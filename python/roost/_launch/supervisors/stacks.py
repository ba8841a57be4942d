"""Reads the Python stacks of trainers from outside, which a held GIL does not prevent."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from roost._launch.supervisors.child import SUPERVISOR_MODULES, Child
from roost._launch.supervisors.memory_files import MemoryFile
from roost.actor import Actor, ActorError, HostMesh, SupervisionError, current_rank, endpoint

_SIGNAL = signal.SIGRTMIN + 8
_WRITE_SECONDS = 2
_ANSWER_SECONDS = 5
_LAUNCHER = ('"<frozen runpy>"', "/runpy.py", str(Path(__file__).parents[1]))


def offer_stack() -> MemoryFile:
    """In a trainer: the file to which it writes its main thread's stack on demand."""
    file = MemoryFile.make("roost-stack")
    faulthandler.register(_SIGNAL, file.descriptor, all_threads=False)
    return file


def read_stacks(hosts: HostMesh, files: Mapping[int, MemoryFile], per_host: int) -> dict[int, str]:
    """By rank, of those that answer."""
    readers = Child.spawn(hosts, "stacks", _StackReader, preload=SUPERVISOR_MODULES)
    try:
        answers = readers.actor.read.call(files, per_host).get(_ANSWER_SECONDS)
    except (TimeoutError, ActorError, SupervisionError):
        return {}
    finally:
        readers.stop()
    return {rank: stack for stacks in answers.values() for rank, stack in sorted(stacks.items())}


class _StackReader(Actor):
    """On each host of a replica."""

    @endpoint
    def read(self, files: Mapping[int, MemoryFile], per_host: int) -> dict[int, str]:
        starts = {}
        for rank, file in files.items():
            if rank // per_host == current_rank().rank:
                with contextlib.suppress(OSError):
                    starts[rank] = file.size()
                    os.kill(file.pid, _SIGNAL)
        stacks: dict[int, str] = {}
        deadline = time.monotonic() + _WRITE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            before, stacks = stacks, {r: _text_from(files[r], start) for r, start in starts.items()}
            if all(stacks.values()) and stacks == before:
                break
        return {rank: _without_launcher(stack) for rank, stack in stacks.items() if stack}


def _text_from(file: MemoryFile, start: int) -> str:
    with contextlib.suppress(OSError):
        return file.path.read_bytes()[start:].decode(errors="replace")
    return ""


def _without_launcher(stack: str) -> str:
    """The newest call comes first, so the launcher's own are at the end."""
    lines = stack.splitlines()
    lines = list(itertools.takewhile(lambda line: not line.endswith(" in _run_program"), lines))
    while len(lines) > 2 and any(part in lines[-1] for part in _LAUNCHER):
        lines.pop()
    return "\n".join(lines)
