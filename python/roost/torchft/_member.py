"""A session that alternates between entering a step and one round that ends it."""

from __future__ import annotations

import secrets
import signal
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from roost import _core
from roost._run.membership import Membership, at_lighthouse
from roost.ft._rounds import Phase
from roost.ft._session import Session, StateCallbacks
from roost.torchft._store import Ranks

_KIND = 1
# The lighthouse speaks a few times a second, so a shorter wait could end a healthy group.
_LEAST_TIMEOUT_SECONDS = 5


def join_at(address: str, ranks: Ranks) -> Membership:
    """TorchFT's groups have names, which need not differ, and no numbers."""
    return at_lighthouse(address, secrets.randbits(31), ranks.broadcast)


class Member:
    def __init__(
        self,
        membership: Membership,
        callbacks: StateCallbacks,
        ranks: Ranks,
        settings: Mapping[str, object],
        *,
        name: str,
        timeout: timedelta,
        striped: bool = False,
        progress: int = 0,
    ) -> None:
        pairs = [(key, str(value)) for key, value in settings.items()]
        self.session = Session(membership, ranks.rank, ranks.size)
        self.session.connect(
            callbacks,
            _core.JobConfig(shares=1, elastic=True, replays=False, striped=striped, settings=pairs),
            ranks.broadcast,
            name=name,
            progress=progress,
            timeout=max(timeout.total_seconds(), _LEAST_TIMEOUT_SECONDS),
        )
        self.participant = self.session.participant
        self._rounds = self.session.rounds
        if membership.supervised:
            self.session.leave_at(signal.SIGTERM)

    def enter(self, timeout: timedelta) -> None:
        """Waits until a step may begin. After a timeout, another call goes on waiting."""
        deadline = time.monotonic() + timeout.total_seconds()

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"no quorum within {timeout.total_seconds():g} s: the lighthouse is out of "
                    "reach or has too few groups, or a group has yet to heal"
                )

        self._end_round_left_open()
        try:
            if self._rounds.phase is Phase.JOIN:
                self._rounds.join(check_deadline)
            self._rounds.enter(check_deadline)
        finally:
            self.session.wait_for_donation()

    def agree(self, note: object, digest: int = 0) -> list[Any]:
        """Returns the note of every voter. One whose digest differs is evicted."""
        self._end_round_left_open()
        return self._rounds.exchange(_KIND, note, digest).notes

    def leave(self, finished: bool) -> None:
        self.session.leave(finished)

    def _end_round_left_open(self) -> None:
        """An exception that the program has caught may have left one. A dismissal comes again."""
        if self._rounds.phase is Phase.ROUND:
            self._rounds.finish()
