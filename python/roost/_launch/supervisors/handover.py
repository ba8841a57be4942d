"""Keeps the state of replicas that leave until a checkpoint has it, or others go on. No I/O."""

from __future__ import annotations

from collections.abc import Collection

from roost._launch.reports import Leaving
from roost._run.events import Checkpointed, Committed, Fault, Resumed, Retired

# Replicas that get a signal together do not all tell of it at the same moment.
_SECONDS_TO_LEAVE_TOO = 2
_SECONDS_FOR_THE_LEADER = 10


class Handover:
    """The leader writes a checkpoint as it leaves. If none comes of that, another is told to."""

    def __init__(self) -> None:
        self.writers: set[int] = set()
        self.waiting: dict[int, tuple[int, float]] = {}
        """The step of each that has left and still has its state, and since when."""
        self._training: dict[int, int] = {}  # The last step of each.
        self._saved = 0

    def hear(self, message: object, now: float) -> None:
        match message:
            case Committed() if message.epoch:
                self._training[message.reporter] = message.step
            case Checkpointed(step):
                self._saved = max(step, self._saved)
            case Resumed(step):
                self._saved = step
            case Leaving(replica, step, writes):
                self._training.pop(replica, None)
                if writes:
                    self.writers.add(replica)
                else:
                    self.waiting[replica] = step, now
            case Fault(replica=int(replica)) | Retired(replica):
                self.writers.discard(replica)
                self.waiting.pop(replica, None)
                self._training.pop(replica, None)

    def decide(self, doomed: Collection[int], now: float) -> dict[int, bool]:
        """Who may go, and whether it must write first. The doomed are about to leave as well."""
        staying = [step for replica, step in self._training.items() if replica not in doomed]
        orders = {}
        for replica, (step, since) in list(self.waiting.items()):
            goes_on = staying and (max(staying) > step + 1 or now - since > _SECONDS_TO_LEAVE_TOO)
            if step <= self._saved or goes_on:
                orders[replica] = False
                del self.waiting[replica]
        if self.waiting and not self.writers:
            furthest = max(self.waiting, key=lambda replica: self.waiting[replica][0])
            if not self._training or now - self.waiting[furthest][1] > _SECONDS_FOR_THE_LEADER:
                orders[furthest] = True
                self.writers.add(furthest)
                del self.waiting[furthest]
        return orders
