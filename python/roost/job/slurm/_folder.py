"""The shared folder through which a SLURM job's controller, supervisors and hosts communicate.

Each fact is a *record*: a file whose name holds it, so that one listing of the folder gives all.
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

ERROR_PREFIX = "roost-error:"
"""Begins our own lines in a `began` record, which also gets whatever a site's prologs print."""

Kind = Literal[
    # A supervisor writes these two about its job.
    "began",  # The file collects the errors that kept hosts from starting.
    "over",  # The supervisor has no hosts left, and will start none.
    # The controller writes these about a slot. Their serial is the time of writing.
    "start",  # The job's supervisor is to start a host on this node.
    "failed",  # The supervisor renames `start` to this when that step has ended.
    "submitted",  # This extra job was submitted for the slot.
    "avoid",  # No host is to start on this node.
    # These are about a host. Their serial is its step.
    "up",  # It listens at the address in the file.
    "gone",  # It has ended, or the controller has given it up.
    "notice",  # It has been told to leave.
    "kill",  # It may still run, so the next host on its node is to kill it.
]


@dataclass(frozen=True)
class Plan:
    """What a supervisor is to do."""

    meshes: dict[str, int]
    host_command: list[str]
    margin_seconds: int | None
    is_users_job: bool
    """The hosts are steps of an allocation that the user made."""
    has_launcher: bool
    """A launcher replaces lost hosts, and carries on after a requeue."""
    on_requeue: list[str]
    client: list[str]

    @property
    def size(self) -> int:
        return sum(self.meshes.values())


@dataclass(frozen=True)
class Record:
    kind: Kind
    restarts: int
    """How often the main job had been requeued."""
    job: int
    slot: int = 0
    generation: int = 0
    serial: int = 0
    node: str = ""

    @property
    def name(self) -> str:
        return ",".join(map(str, dataclasses.astuple(self)))

    def as_kind(self, kind: Kind) -> Record:
        return dataclasses.replace(self, kind=kind)


@dataclass(frozen=True)
class JobFolder:
    """Writing to a folder that is gone does nothing, since its job has been killed."""

    path: Path

    @property
    def token(self) -> Path:
        """Supervisors end their hosts when it is removed."""
        return self.path / "token"

    @property
    def step_name(self) -> str:
        return self.path.name.lstrip(".")

    def save_plan(self, plan: Plan) -> None:
        (self.path / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))

    def load_plan(self) -> Plan:
        return Plan(**json.loads((self.path / "plan.json").read_text()))

    def records(self) -> list[Record]:
        records = []
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(path.name for path in self.path.iterdir()):
                fields: list[Any] = name.split(",")
                if len(fields) == 7 and all(field.isdecimal() for field in fields[1:6]):
                    fields[1:6] = map(int, fields[1:6])
                    records.append(Record(*fields))
        return records

    def read(self, record: Record) -> str:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / record.name).read_text(errors="replace").strip()
        return ""

    def start_error(self, restarts: int, job: int) -> str:
        """Returns the first thing that kept a host of this job from starting."""
        found = re.search(f"{ERROR_PREFIX} (.*)", self.read(Record("began", restarts, job)))
        return found[1] if found else ""

    def add(self, record: Record) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.path / record.name).touch()

    def rename(self, record: Record, kind: Kind) -> None:
        """Does nothing if another process has renamed it first."""
        with contextlib.suppress(FileNotFoundError):
            (self.path / record.name).rename(self.path / record.as_kind(kind).name)

    def remove(self, record: Record) -> None:
        (self.path / record.name).unlink(missing_ok=True)


def without_notice(records: list[Record]) -> list[Record]:
    """Returns the hosts that are up and have not been told to leave."""
    known = set(records)
    return [each for each in records if each.kind == "up" and each.as_kind("notice") not in known]


def is_under_notice(job: int, records: Iterable[Record]) -> bool:
    """Whether the job as a whole has notice: some host has had it, and so have all that are up."""
    own = [each for each in records if each.job == job]
    return any(each.kind == "notice" for each in own) and not without_notice(own)
