"""A session that alternates between entering a step and one round that ends it."""

from __future__ import annotations

import pickle
import secrets
import signal
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from roost import _core
from roost._run.membership import Membership, at_lighthouse
from roost.ft._session import Holder, Session, notes_of
from roost.torchft._store import Ranks

_KIND = 1
# The lighthouse speaks a few times a second, so a shorter wait could end a healthy group.
_LEAST_PATIENCE_SECONDS = 5


def join_at(address: str, ranks: Ranks) -> Membership:
    """TorchFT's groups have names, which need not differ, and no numbers."""
    return at_lighthouse(address, secrets.randbits(31), ranks.broadcast)


class Member:
    def __init__(
        self,
        membership: Membership,
        holder: Holder,
        ranks: Ranks,
        settings: Mapping[str, object],
        *,
        name: str,
        patience: timedelta,
        striped: bool = False,
        progress: int = 0,
    ) -> None:
        terms = [(key, str(value)) for key, value in settings.items()]
        self.session = Session(
            membership,
            holder,
            _core.Charter(shares=1, elastic=True, replays=False, striped=striped, settings=terms),
            rank=ranks.rank,
            ranks=ranks.size,
            broadcast=ranks.broadcast,
            name=name,
            progress=progress,
            patience=max(patience.total_seconds(), _LEAST_PATIENCE_SECONDS),
        )
        self.participant = self.session.participant
        self._is_seated = False
        self._is_entering = False
        self._is_in_round = False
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
            if not self._is_seated:
                self.session.await_proceed(check_deadline)
                self._is_seated = True
            if not self._is_entering:
                self._is_entering = True
                self.participant.enter(keeps_state=False)
            self.session.await_proceed(check_deadline)
            self._is_entering = False
        finally:
            self.session.settle()

    def agree(self, note: object, digest: int = 0) -> list[Any]:
        """The note of every seat, alike for all. A seat whose digest differs is put out."""
        self._end_round_left_open()
        self._is_in_round = True
        self.participant.begin(
            _KIND,
            0,
            dealt=False,
            quantized=False,
            idle=False,
            digest=digest,
            note=pickle.dumps(note),
        )
        commit = self.session.await_commit(_KIND)
        self._is_in_round = False
        return notes_of(commit)

    def leave(self, finished: bool) -> None:
        self.session.leave(finished)

    def _end_round_left_open(self) -> None:
        """By an exception that the program has caught. If that was a dismissal, it comes again."""
        if self._is_in_round:
            self.session.await_commit(_KIND)
            self._is_in_round = False
