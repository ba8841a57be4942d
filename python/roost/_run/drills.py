"""Fault drills: what `--inject` asks for, when each is due, and what it does to its victim.

CONTRIBUTING.md says how to add one.
"""

from __future__ import annotations

import os
import random
import re
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from roost._common.errors import InputError
from roost._run.membership import granted

_SECONDS_IN = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Drill:
    kind: str
    role: str = "trainer"
    replica: int | None = None
    """None for any replica, and for the lighthouse."""
    rank: int | None = None
    step: int | None = None
    every: float | None = None
    down: float = 0

    def strike(self) -> None:
        """Runs inside the victim's process, so that it can hit no other."""
        KINDS[self.kind](self)


def _kill(drill: Drill) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _freeze(drill: Drill) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def _break_collective(drill: Drill) -> None:
    if (membership := granted()) is not None:
        membership.breaks_next_collective = True


KINDS: dict[str, Callable[[Drill], None]] = {
    "kill": _kill,
    "freeze": _freeze,
    "collective": _break_collective,
}


def _seconds(text: str) -> float | None:
    match = re.fullmatch(r"(\d*\.?\d+)(ms|s|m|h|)", text)
    return float(match[1]) * _SECONDS_IN[match[2]] if match else None


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


# For each item an example, and a parser that gives None for a bad value.
_ITEMS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "every": ("15s", _seconds),
    "step": ("40", _count),
    "replica": ("0", _count),
    "rank": ("0", _count),
    "down": ("60s", _seconds),
    "role": ("lighthouse", lambda text: text if text in ("trainer", "lighthouse") else None),
}


def parse_drill(spec: str, replicas: int, ranks: int = 1) -> Drill:
    try:
        drill = _parse(spec)
        _check(drill, replicas, ranks)
    except ValueError as error:
        raise InputError(f"--inject {spec!r}: {error}") from None
    return drill


def _parse(spec: str) -> Drill:
    kind, _, rest = spec.partition(":")
    if kind.strip() not in KINDS:
        raise ValueError(f"it must begin with {_one_of([f'{each}:' for each in KINDS])}")
    items = {}
    for item in filter(None, rest.replace(" ", "").split(",")):
        key, _, text = item.partition("=")
        if key not in _ITEMS or (value := _ITEMS[key][1](text)) is None:
            examples = [f"{name}={example}" for name, (example, _) in _ITEMS.items()]
            raise ValueError(f"{item!r} is not like {_one_of(examples)}")
        items[key] = value
    return Drill(kind.strip(), **items)


def _one_of(choices: list[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def _check(drill: Drill, replicas: int, ranks: int) -> None:
    if (drill.every is None) == (drill.step is None) or 0 in (drill.every, drill.step):
        raise ValueError("give either every= or step=, above 0")
    if drill.role == "lighthouse":
        if (drill.replica, drill.rank, drill.down) != (None, None, 0):
            raise ValueError("role=lighthouse goes without replica=, rank= and down=")
        if drill.kind == "collective":
            raise ValueError("the lighthouse takes part in no collective")
    elif (drill.rank or 0) >= ranks:
        raise ValueError(f"the ranks are numbered from 0 to {ranks - 1}")
    elif (drill.replica or 0) >= replicas:
        raise ValueError(f"the replicas are numbered from 0 to {replicas - 1}")
    elif replicas == 1:
        raise ValueError("the only replica would have no peer to heal from; add --replicas")


class DrillSchedule:
    """Says when one drill is due, and chooses its victim."""

    def __init__(self, drill: Drill, ranks: int) -> None:
        self._drill, self._ranks = drill, ranks
        self._since: float | None = None
        self.has_struck = False

    def take_if_due(self, now: float, step: int, holders: Collection[int]) -> Drill | None:
        """The drill with its victim filled in. It spares the last replica that holds the state."""
        drill = self._drill
        if drill.every is not None:
            if step > 0 and self._since is None:
                self._since = now  # The clock starts with the first step.
            if self._since is None or now - self._since < drill.every:
                return None
        elif self.has_struck or step < (drill.step or 0):
            return None
        if drill.role == "trainer":
            victims = [replica for replica in holders if drill.replica in (None, replica)]
            if len(holders) < 2 or not victims:
                return None
            rank = random.randrange(self._ranks) if drill.rank is None else drill.rank
            drill = replace(drill, replica=random.choice(victims), rank=rank)
        self._since, self.has_struck = now, True
        return drill
