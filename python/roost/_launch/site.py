"""What differs from one host of a job to the next: its paths, and its address."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from roost._common.gpus import Inventory
from roost._common.output import ignore_failed_writes
from roost._run.run_folder import RunFolder

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Site:
    hostname: str
    folder: RunFolder
    is_mirror: bool = False
    """The host cannot write to the run folder, and this is one of its own in place of it."""
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """Where it has what the controller has at these paths."""
    ip: str = LOOPBACK
    """At which the other hosts reach it."""
    listen: str = f"tcp://{LOOPBACK}:0"
    gpus: Inventory = field(default_factory=Inventory)
    code_copy: Path | None = None
    """Where it has the snapshot's files, if it lacks the script."""

    def locate(self, path: Path) -> Path:
        for original, copy in self.copies.items():
            if path.absolute().is_relative_to(original):
                return copy / path.absolute().relative_to(original)
        return path

    def write_output_to(self, name: str) -> None:
        """A mirror does not last, so there the output stays with the worker's own.

        So it does while the run folder cannot be written.
        """
        if not self.is_mirror:
            path = self.folder.logs / f"{name}.log"
            with contextlib.suppress(OSError), path.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)


_own: Site | None = None


def settle_at(site: Site) -> None:
    """In a trainer."""
    global _own
    _own = site
    ignore_failed_writes()


def own_site() -> Site:
    assert _own is not None, "only a trainer has one"
    return _own


def on_this_host(path: Path) -> Path:
    """In a trainer: one of the program's inputs, or a path in the run folder."""
    return path if _own is None else _own.locate(path)
