"""All that the actors of a job need to know."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roost._launch.events import Event, Started
from roost._launch.membership import Directions
from roost._launch.settings import JobSettings
from roost.actor import Port


@dataclass(frozen=True)
class Program:
    """What each trainer runs."""

    main: Callable[[], object]
    preload: tuple[str, ...]
    """Imported once, in the warm template, rather than at each restart."""
    quiet: bool
    """Its output goes to the run folder's logs, and the terminal shows the progress."""
    meets: bool = True
    """It may call init_process_group, and so needs a store to meet at."""


@dataclass(frozen=True)
class Plan:
    run_id: str
    settings: JobSettings
    program: Program
    directions: Directions
    work: Path
    logs: Path
    controller: Port[Event]

    @property
    def view_store(self) -> Path:
        return self.work / "views"

    def stack_file(self, replica: int, rank: int) -> Path:
        return self.work / f"stack-{replica}-{rank}"

    def announce(self, role: str, replica: int | None = None, rank: int = 0) -> None:
        self.controller.send(Started(role, socket.gethostname(), os.getpid(), replica, rank))

    def write_output_to(self, name: str) -> None:
        with (self.logs / f"{name}.log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
