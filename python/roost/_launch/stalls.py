"""When to show where replicas stand that make no progress. It ends none of them. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from roost._run.events import Stalled

_WAIT_FOR_STACKS_SECONDS = 10
# So that a replica that is due for eviction is evicted first.
_SLACK_SECONDS = 1
_NO_STACK = "No stack: it has not started, is frozen, or waits in the kernel."


class StallDetector:
    def __init__(self, hang_timeout: float) -> None:
        self._timeout = hang_timeout
        self._moved_at: dict[int, float] = {}
        self._due_at: dict[int, float] = {}
        self._asked_at = 0.0
        self._stacks: dict[int, Mapping[int, str] | None] = {}  # Of those that have been asked.

    def on_progress(self, replica: int, now: float) -> None:
        self._moved_at[replica] = now
        self._due_at[replica] = now + self._timeout + _SLACK_SECONDS
        self._stacks.pop(replica, None)

    def whom_to_ask(self, running: Collection[int], now: float) -> list[int]:
        """Each is asked again once it has stood still for twice as long."""
        for replica in self._moved_at.keys() - running:
            del self._moved_at[replica], self._due_at[replica]
            self._stacks.pop(replica, None)
        for replica in set(running) - self._moved_at.keys():
            self.on_progress(replica, now)
        if self._stacks or all(now < due for due in self._due_at.values()):
            return []
        still = [r for r, then in self._moved_at.items() if now - then > self._timeout / 2]
        self._due_at.update({replica: 2 * now - self._moved_at[replica] for replica in still})
        self._stacks, self._asked_at = dict.fromkeys(sorted(still)), now
        return still

    def on_stacks(self, replica: int, by_rank: Mapping[int, str]) -> None:
        if replica in self._stacks:
            self._stacks[replica] = by_rank

    def take_report(self, ranks: int, now: float) -> Stalled | None:
        is_early = now - self._asked_at < _WAIT_FOR_STACKS_SECONDS
        if not self._stacks or (is_early and None in self._stacks.values()):
            return None
        stacks, self._stacks = self._stacks, {}
        seconds = self._asked_at - min(self._moved_at[replica] for replica in stacks)
        return Stalled(list(stacks), seconds, _grouped(stacks, ranks))


def _grouped(stacks: Mapping[int, Mapping[int, str] | None], ranks: int) -> str:
    places: dict[str, list[str]] = defaultdict(list)
    for replica, by_rank in stacks.items():
        for rank in range(ranks):
            place = f"{replica}" if ranks == 1 else f"{replica} (rank {rank})"
            places[(by_rank or {}).get(rank, _NO_STACK)].append(place)
    return "\n".join(
        f"Replica{'s' * (len(names) > 1)} {', '.join(names)}: {stack}"
        for stack, names in places.items()
    )
