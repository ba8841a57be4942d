"""Which replica runs on which hosts. No I/O."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque

_FAILURES_OF_A_BAD_HOST = 3
_FAILURE_WINDOW_SECONDS = 1800


class Placement:
    """Hosts go by their addresses."""

    def __init__(self, replicas_per_host: int, hosts_per_replica: int) -> None:
        self._capacity, self._span = replicas_per_host, hosts_per_replica
        self.homes: dict[int, list[str]] = {}
        self.slots: dict[int, int] = {}
        """No two replicas of a host have the same. It decides which GPUs they get."""
        self.waiting: list[int] = []
        self._guests: dict[str, set[int]] = defaultdict(set)
        self._open: list[str] = []
        self._failures: dict[str, deque[float]] = {}

    def open(self, host: str) -> None:
        self._open.append(host)

    def close(self, host: str) -> None:
        """It takes no more replicas. Those that it has stay until they are vacated."""
        if host in self._open:
            self._open.remove(host)
        self._failures.pop(host, None)

    def guests(self, host: str) -> list[int]:
        return sorted(self._guests.get(host, ()))

    def vacate(self, replica: int) -> None:
        for host in self.homes.pop(replica, ()):
            self._guests[host].discard(replica)

    def place(self) -> list[int]:
        """Gives homes to those that wait, on the emptiest hosts. Returns who got one."""
        placed = []
        free = [(len(self._guests[host]), i, host) for i, host in enumerate(self._with_room())]
        heapq.heapify(free)
        while self.waiting and len(free) >= self._span:
            placed.append(replica := self.waiting.pop(0))
            chosen = [heapq.heappop(free) for _ in range(self._span)]
            self.homes[replica] = [host for _, _, host in chosen]
            taken = {self.slots[guest] for guest in self._guests[self.homes[replica][0]]}
            self.slots[replica] = min(set(range(len(taken) + 1)) - taken)
            for load, order, host in chosen:
                self._guests[host].add(replica)
                if load + 1 < self._capacity:
                    heapq.heappush(free, (load + 1, order, host))
        return placed

    def could_do_without(self, host: str) -> bool:
        """Whether the other hosts have room for its replicas."""
        others = (other for other in self._with_room() if other != host)
        room = sum(self._capacity - len(self._guests[other]) for other in others)
        return room >= len(self.guests(host)) + len(self.waiting) * self._span

    def keeps_failing(self, host: str, now: float) -> bool:
        """Counts one more failure there."""
        times = self._failures.setdefault(host, deque(maxlen=_FAILURES_OF_A_BAD_HOST))
        times.append(now)
        return len(times) == times.maxlen and now - times[0] < _FAILURE_WINDOW_SECONDS

    def _with_room(self) -> list[str]:
        return [host for host in self._open if len(self._guests[host]) < self._capacity]
