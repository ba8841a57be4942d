"""The folder through which a SLURM job's controller, keepers and hosts tell each other things.

It outlives each of them, so a job object from a pickle knows as much as the one that launched it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

TROUBLE = "roost-trouble:"
"""Marks a line for a `began` note, which also gets whatever a site's prologs print."""

Kind = Literal[
    "began",  # A keeper has. The file gathers what kept hosts from starting.
    "over",  # That keeper has no hosts any more, and will start none.
    "up",  # A host listens, at the address in the file. The serial is its step.
    "gone",  # That host has ended.
    "notice",  # That host has been told to leave.
    "lost",  # The controller wants another in its place.
    "silent",  # It may still run, so the next host on its node is to kill it.
    "again",  # The keeper is to start one on this node. The serial is the time of asking.
    "failed",  # That did not work.
    "further",  # This job was submitted for the slot.
    "refused",  # SLURM took no such job, or it gave no host. The serial is the time of asking.
    "avoid",  # No host is to start on this node.
]


@dataclass(frozen=True)
class Plan:
    """What a keeper is to do."""

    meshes: dict[str, int]
    host_command: list[str]
    margin_seconds: int | None
    is_borrowed: bool
    """The allocation is the user's."""
    is_supervised: bool
    """A launcher replaces lost hosts, and carries on after a requeue."""
    on_requeue: list[str]
    client: list[str]


@dataclass(frozen=True)
class Note:
    """The name of a file, so that one listing tells all."""

    kind: Kind
    generation: int
    """How often the first job had been requeued."""
    job: int
    slot: int = 0
    serial: int = 0
    node: str = ""

    @property
    def name(self) -> str:
        return ",".join(map(str, dataclasses.astuple(self)))


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def token(self) -> Path:
        """Keepers end their hosts when it is removed."""
        return self.path / "token"

    @property
    def step_name(self) -> str:
        return self.path.name.lstrip(".")

    def save_plan(self, plan: Plan) -> None:
        (self.path / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))

    def load_plan(self) -> Plan:
        return Plan(**json.loads((self.path / "plan.json").read_text()))

    def notes(self) -> list[Note]:
        notes = []
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(path.name for path in self.path.iterdir()):
                fields: list[Any] = name.split(",")
                if len(fields) == 6 and all(field.isdecimal() for field in fields[1:5]):
                    fields[1:5] = map(int, fields[1:5])
                    notes.append(Note(*fields))
        return notes

    def read(self, note: Note) -> str:
        try:
            return (self.path / note.name).read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def trouble(self, began: Note) -> str:
        """The first thing that kept a host from starting."""
        found = re.search(f"{TROUBLE} (.*)", self.read(began))
        return found[1] if found else ""

    def add(self, note: Note) -> None:
        with contextlib.suppress(FileNotFoundError):  # The job has been killed.
            (self.path / note.name).touch()

    def change(self, note: Note, **fields: Any) -> bool:
        """Returns False if another process was first."""
        try:
            (self.path / note.name).rename(self.path / dataclasses.replace(note, **fields).name)
        except FileNotFoundError:
            return False
        return True

    def remove(self, note: Note) -> None:
        (self.path / note.name).unlink(missing_ok=True)


def is_under_notice(job: int, notes: Iterable[Note]) -> bool:
    """Whether the job as a whole is: a host has had notice, and none is up that has not."""
    own = [note for note in notes if note.job == job]
    told = {(note.slot, note.serial) for note in own if note.kind == "notice"}
    return bool(told) and all((n.slot, n.serial) in told for n in own if n.kind == "up")
