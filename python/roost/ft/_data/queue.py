"""The shares that are still to be trained."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any


class ShareQueue:
    """All numbers from 0 up, less those that were taken. Its state lives in the given dict."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        state.update(fresh=0, returned=[])

    def peek(self, position: int) -> int:
        returned: list[int] = self._state["returned"]
        fresh: int = self._state["fresh"]
        return returned[position] if position < len(returned) else fresh + position - len(returned)

    def take(self, numbers: Collection[int]) -> None:
        """Those that are passed over stay at the front."""
        fresh = max(self._state["fresh"], max(numbers, default=-1) + 1)
        waiting = {*self._state["returned"], *range(self._state["fresh"], fresh)}
        self._state.update(fresh=fresh, returned=sorted(waiting.difference(numbers)))

    def put_back(self, numbers: Iterable[int]) -> None:
        self._state["returned"] = sorted([*self._state["returned"], *numbers])
