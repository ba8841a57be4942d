"""Fault drills: what `--inject` asks for, and when each is due."""

from __future__ import annotations

import random
import re
from collections.abc import Collection
from dataclasses import dataclass

from roost._common.options import InputError

_KINDS = ("kill", "freeze", "collective")
_SECONDS_IN = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Strike:
    kind: str
    replica: int | None
    """None for the lighthouse."""
    rank: int = 0
    down: float = 0


@dataclass
class Drill:
    kind: str
    ranks: int
    lighthouse: bool = False
    replica: int | None = None
    rank: int | None = None
    step: int | None = None
    every: float | None = None
    down: float = 0
    has_struck: bool = False
    _last: float | None = None

    @classmethod
    def parse(cls, spec: str, replicas: int, ranks: int = 1) -> Drill:
        try:
            return cls._parse(spec, replicas, ranks)
        except ValueError as error:
            raise InputError(f"--inject {spec!r}: {error}") from None

    @classmethod
    def _parse(cls, spec: str, replicas: int, ranks: int = 1) -> Drill:
        kind, _, rest = spec.partition(":")
        if kind.strip() not in _KINDS:
            raise ValueError("it must begin with kill:, freeze: or collective:")
        drill = cls(kind.strip(), ranks)
        for item in filter(None, rest.replace(" ", "").split(",")):
            key, _, value = item.partition("=")
            duration = re.fullmatch(r"(\d*\.?\d+)(ms|s|m|h|)", value)
            if key in ("every", "down") and duration:
                setattr(drill, key, float(duration[1]) * _SECONDS_IN[duration[2]])
            elif key in ("step", "replica", "rank") and value.isdecimal():
                setattr(drill, key, int(value))
            elif key == "role" and value in ("trainer", "lighthouse"):
                drill.lighthouse = value == "lighthouse"
            else:
                raise ValueError(
                    f"{item!r} is not like every=15s, step=40, replica=0, rank=0, down=60s "
                    "or role=lighthouse"
                )
        if (drill.every is None) == (drill.step is None) or 0 in (drill.every, drill.step):
            raise ValueError("give either every= or step=, above 0")
        if drill.lighthouse and (drill.replica, drill.rank, drill.down) != (None, None, 0):
            raise ValueError("role=lighthouse goes without replica=, rank= and down=")
        if drill.lighthouse and drill.kind == "collective":
            raise ValueError("the lighthouse takes part in no collective")
        if (drill.rank or 0) >= ranks:
            raise ValueError(f"the ranks are numbered from 0 to {ranks - 1}")
        if drill.replica is not None and drill.replica >= replicas:
            raise ValueError(f"the replicas are numbered from 0 to {replicas - 1}")
        if replicas == 1 and not drill.lighthouse:
            raise ValueError("the only replica would have no peer to heal from; add --replicas")
        return drill

    def strike_if_due(self, now: float, step: int, holders: Collection[int]) -> Strike | None:
        """Waits rather than strike the last replica that holds the state."""
        if self.every is not None:
            if step > 0 and self._last is None:
                self._last = now  # The clock starts with the first step.
            if self._last is None or now - self._last < self.every:
                return None
        elif self._last is not None or step < (self.step or 0):
            return None

        victim = None
        if not self.lighthouse:
            victims = [replica for replica in holders if self.replica in (None, replica)]
            if len(holders) < 2 or not victims:
                return None
            victim = random.choice(victims)
        self._last, self.has_struck = now, True
        rank = random.randrange(self.ranks) if self.rank is None else self.rank
        return Strike(self.kind, victim, 0 if self.lighthouse else rank, self.down)
