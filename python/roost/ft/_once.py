"""A round whose first share is the call of a function, and that share's note the result."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from typing import Any

import torch

from roost import _core
from roost._launch.events import Called, Position
from roost.ft._buffers import Changes
from roost.ft._checks import Checks
from roost.ft._rounds import Kind, Rounds
from roost.ft._session import Session, check_kind
from roost.ft._state import RegisteredState

_MAX_LOGGED_BYTES = 4096


class Once:
    def __init__(
        self,
        session: Session,
        rounds: Rounds,
        state: RegisteredState,
        checks: Checks,
        device: torch.device,
        seed: Callable[..., None],
    ) -> None:
        self._session = session
        self._rounds = rounds
        self._state = state
        self._checks = checks
        self._device = device
        self._seed = seed
        self.calls = 0
        """Since the last step began."""
        self._is_under_way = False

    def check_returned(self) -> None:
        if self._is_under_way:
            raise RuntimeError(
                "a call of once has not returned. Its function cannot use the Replica, and must "
                "catch its own exceptions if the program is to go on"
            )

    def agree_on(self, function: Callable[[], Any]) -> bytes:
        """Its result, pickled."""
        session, participant = self._session, self._session.participant
        self._rounds.before_once()
        self.calls += 1
        notes: list[bytes] = []
        while not notes:
            digest = self._rounds.digest()
            participant.begin(
                Kind.ONCE, 0, dealt=True, quantized=False, idle=False, digest=digest, note=b""
            )
            while isinstance(turn := session.next_turn(), _core.Compute):
                participant.computed(self._call(function) if turn.share == 0 else None)
            assert isinstance(turn, _core.Commit)
            notes = [note for seat in check_kind(turn, Kind.ONCE).notes for _, note in seat.shares]
        result, changes = pickle.loads(notes[0])
        self._state.buffers.apply(changes, self._device)
        self._seed("after once", self._state.own["completed"], self.calls)
        return bytes(result)

    def _call(self, function: Callable[[], Any]) -> bytes:
        session, state, step = self._session, self._state, self._state.own["completed"]
        membership, rerun = session.membership, session.membership.directions.rerun
        if rerun is not None and (step, self.calls) in rerun.results:
            value = rerun.results[step, self.calls][session.rank]
            return pickle.dumps((pickle.dumps(value), Changes()))

        position, membership.position = membership.position, Position(step, in_once=True)
        session.participant.set_patient(True)
        self._is_under_way = True
        before = state.buffers.read()
        with self._checks.in_once(), state.keeping_modes():
            self._seed("once", step, self.calls)
            result = pickle.dumps(value := function())
        state.attributes.changes_of_forward(in_full=True)
        # Or batch norm's statistics would depend on who has evaluated.
        changes = state.buffers.changed_in_place(before) if self._rounds.keeps_state else Changes()
        self._is_under_way = False
        is_plain = not changes and len(result) <= _MAX_LOGGED_BYTES and _is_json(value)
        said = session.confer([value] * is_plain)  # The other ranks may still be at it.
        if all(said) and self._rounds.keeps_state:
            session.report(Called(step, self.calls, [value for (value,) in said]))
        session.participant.set_patient(False)
        membership.position = position
        return pickle.dumps((result, changes))


def _is_json(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False
