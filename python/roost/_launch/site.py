"""What differs from one host of a job to the next: its paths, its address and its GPUs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from roost._common.gpus import Inventory
from roost._launch.plan import Plan
from roost._run.remote_store import RemoteStore, StoreServer
from roost._run.run_folder import JOURNALS, RunFolder
from roost._run.store import Store

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class HostInfo:
    name: str
    root: Path
    """Of the run folder, or of the host's mirror if it cannot write to that."""
    sees_run_folder: bool = True
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """Where it has what the controller has at these paths. The first that fits counts."""
    ip: str = LOOPBACK
    """At which the other hosts reach it."""
    listen: str = f"tcp://{LOOPBACK}:0"
    gpus: Inventory = field(default_factory=Inventory)
    code_copy: Path | None = None
    """Where it has the snapshot's files, if it lacks the script."""
    journals: str = JOURNALS
    """The key of the folder for its supervisors' journals."""

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.root))

    def open_store(self, plan: Plan, find_server: Callable[[], StoreServer]) -> Store:
        return plan.folder_store() if self.sees_run_folder else RemoteStore(self.root, find_server)

    def locate(self, path: Path) -> Path:
        for original, copy in self.copies.items():
            if path.absolute().is_relative_to(original):
                return copy / path.absolute().relative_to(original)
        return path

    def write_output_to(self, name: str) -> None:
        """A mirror does not last, so there the output stays with that of `roost host`.

        So it does while the run folder cannot be written.
        """
        if self.sees_run_folder:
            path = self.folder.logs / f"{name}.log"
            with contextlib.suppress(OSError), path.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)


_own: HostInfo | None = None


def set_own_host(host: HostInfo) -> None:
    global _own
    _own = host


def own_host() -> HostInfo:
    assert _own is not None, "only a trainer has one"
    return _own


def on_this_host(path: Path) -> Path:
    """In a trainer: one of the program's inputs, or a path in the run folder."""
    return path if _own is None else _own.locate(path)
