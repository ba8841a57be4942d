"""DiLoCo's record of who trains which shares, and which of them have reached the shared weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from roost.ft._data.queue import ShareQueue


class Ledger:
    """Every replica keeps the same one, in the given dict. No I/O.

    For each member it has, by step, the shares that were dealt and how many fragments have synced
    them. An entry goes once all have.
    """

    def __init__(self, state: dict[str, Any], queue: ShareQueue, shares: int) -> None:
        self._state = state
        self._queue = queue
        self._shares = shares
        state.update(work={}, full_size=0)

    def shares_of(self, member: int, step: int) -> list[int]:
        numbers: list[int] = self._state["work"].get(member, {}).get(step, ([], 0))[0]
        return numbers

    def has_unsynced(self, member: int, last_step: int) -> bool:
        return any(step <= last_step for step in self._state["work"].get(member, ()))

    def start_over(self, last_step: int) -> None:
        """The members have changed, so what was dealt for later steps goes back in the queue."""
        self._state["full_size"] = 0
        for steps in self._state["work"].values():
            for step in [step for step in steps if step > last_step]:
                self._queue.put_back(steps.pop(step)[0])

    def deal(self, members: Sequence[int], steps: range) -> None:
        """A member's part does not grow while others are away."""
        self._state["full_size"] = self._state["full_size"] or len(members)
        each, extra = divmod(self._shares, max(self._state["full_size"], len(members)))
        numbers: list[int] = []
        for step in steps:
            for index, member in enumerate(members[: self._shares]):
                first, count = len(numbers), each + (index < extra)
                numbers += map(self._queue.peek, range(first, first + count))
                self._state["work"].setdefault(member, {})[step] = (numbers[first:], 0)
        self._queue.take(numbers)

    def drop_absent(self, present: Collection[int], last_logged: int) -> list[int]:
        """Queues their shares again. Returns those that the log has already."""
        repeated: list[int] = []
        for member in self._state["work"].keys() - present:
            for step, (numbers, _) in self._state["work"].pop(member).items():
                self._queue.put_back(numbers)
                repeated += numbers if step <= last_logged else []
        return sorted(repeated)

    def count_sync(self, last_step: int, fragments: int) -> None:
        for steps in self._state["work"].values():
            for step, (numbers, syncs) in list(steps.items()):
                if step <= last_step:
                    steps[step] = (numbers, syncs + 1)
                    if syncs + 1 == fragments:
                        del steps[step]

    def close(self, last_step: int) -> None:
        """All that was trained has been synced, and the rest will not be trained."""
        self.start_over(last_step)
        self._state["work"].clear()
