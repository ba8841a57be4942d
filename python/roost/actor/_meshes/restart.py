"""Restart policies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from roost import _core


@dataclass(frozen=True)
class Restart:
    """Has the failed ranks of a mesh started again, as they were spawned.

    References to the mesh then work again. A failure past the budget goes to the owner.
    """

    scope: Literal["rank", "mesh"] = "rank"
    """"rank" restarts only the failed rank, and "mesh" all ranks, which then share one budget."""
    budget: int = 3
    """The most restarts within `window` seconds."""
    window: float = 60
    """The seconds for which a restart counts against the budget."""
    backoff: float = 0.1
    """The seconds before a restart. They double with each restart in the window."""
    max_backoff: float = 10
    """The most seconds before a restart."""

    def __post_init__(self) -> None:
        if self.scope not in ("rank", "mesh"):
            raise ValueError(f"the scope is 'rank' or 'mesh', not {self.scope!r}")
        if not isinstance(self.budget, int) or not 0 <= self.budget <= 1_000_000:
            raise ValueError(f"the budget is a count from 0 to 1,000,000, not {self.budget!r}")
        for name, most in (("window", math.inf), ("backoff", 60), ("max_backoff", 60)):
            if not 0 <= getattr(self, name) <= most:
                raise ValueError(f"{name} is from 0 to {most} seconds, not {getattr(self, name)}")


def policy_of(restart: Restart | None) -> _core.RestartPolicy | None:
    if restart is None:
        return None
    if not isinstance(restart, Restart):
        raise TypeError(f"expected a Restart(...) or None, not {restart!r}")
    return _core.RestartPolicy(
        restart.scope == "mesh",
        restart.budget,
        restart.window,
        restart.backoff,
        restart.max_backoff,
    )
