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
        self._gpu_slots: dict[str, int] = {}
        self._bad_slots: dict[str, set[int]] = defaultdict(set)
        self._gpu_failed_at: dict[int, float] = {}  # By replica, where it is now.

    def open(self, host: str, gpu_slots: int = 0) -> None:
        """`gpu_slots` is for how many replicas it has GPUs of their own."""
        self._open.append(host)
        self._gpu_slots[host] = gpu_slots
        self._bad_slots.pop(host, None)

    def close(self, host: str) -> None:
        """It takes no more replicas. Those that it has stay until they are vacated."""
        if host in self._open:
            self._open.remove(host)
        self._failures.pop(host, None)

    def guests(self, host: str) -> list[int]:
        return sorted(self._guests.get(host, ()))

    def vacate(self, replica: int) -> None:
        self._gpu_failed_at.pop(replica, None)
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
            first = self.homes[replica][0]
            taken = {self.slots[guest] for guest in self._guests[first]} | self._bad_slots[first]
            self.slots[replica] = min(set(range(len(taken) + 1)) - taken)
            for load, order, host in chosen:
                self._guests[host].add(replica)
                if self._room(host) > 0:
                    heapq.heappush(free, (load + 1, order, host))
        return placed

    def could_do_without(self, host: str) -> bool:
        """Whether the other hosts have room for its replicas."""
        others = (other for other in self._with_room() if other != host)
        room = sum(map(self._room, others))
        return room >= len(self.guests(host)) + len(self.waiting) * self._span

    def keeps_failing(self, host: str, now: float) -> bool:
        """Counts one more failure there."""
        times = self._failures.setdefault(host, deque(maxlen=_FAILURES_OF_A_BAD_HOST))
        times.append(now)
        return len(times) == times.maxlen and now - times[0] < _FAILURE_WINDOW_SECONDS

    def gpus_keep_failing(self, replica: int, now: float) -> bool:
        """Counts one more failure of the GPUs that it has."""
        last, self._gpu_failed_at[replica] = self._gpu_failed_at.get(replica), now
        return last is not None and now - last < _FAILURE_WINDOW_SECONDS

    def has_other_slots(self, host: str) -> bool:
        return self._span == 1 and self._gpu_slots[host] - len(self._bad_slots[host]) > 1

    def give_up_slot(self, replica: int) -> bool:
        """For good, if there is another for that replica. Returns whether it did."""
        (host,) = self.homes[replica]
        self._bad_slots[host].add(slot := self.slots[replica] % self._gpu_slots[host])
        movers = sum(map(self.is_in_bad_slot, self.homes)) + len(self.waiting)
        if sum(map(self._room, self._with_room())) < movers:
            self._bad_slots[host].remove(slot)
            return False
        return True

    def is_in_bad_slot(self, replica: int) -> bool:
        host = self.homes[replica][0]
        bad = self._bad_slots[host]
        return bool(bad) and self.slots[replica] % self._gpu_slots[host] in bad

    def _room(self, host: str) -> int:
        """Replicas share GPUs where there are too few, but not once some have gone bad."""
        if not (bad := self._bad_slots[host]):
            return self._capacity - len(self._guests[host])
        staying = sum(not self.is_in_bad_slot(guest) for guest in self._guests[host])
        return min(self._capacity, self._gpu_slots[host] - len(bad)) - staying

    def _with_room(self) -> list[str]:
        return [host for host in self._open if self._room(host) > 0]
