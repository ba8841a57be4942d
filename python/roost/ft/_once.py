"""Calls a function on one replica, and gives all replicas its result and its side effects.

The call is the first share of a round without a sum, and the result is in its replica's note. So
the lighthouse gives it to another replica if the first one dies, as it does with any share.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from roost._run.events import Called, Position
from roost.ft._checks.checks import Checks
from roost.ft._devices import CPU
from roost.ft._rounds import Commit, Round
from roost.ft._session import Session
from roost.ft._state.buffers import BufferChanges
from roost.ft._state.changes import fingerprints_of_plain_objects
from roost.ft._state.optimizers import Options
from roost.ft._state.registered import RegisteredState
from roost.ft._state.restore import restore_objects
from roost.ft._sync.method import RoundKind, SyncMethod
from roost.ft._sync.worker import Worker
from roost.ft._tensors import as_bytes, from_builtins, plain_parts, sample_of, to_builtins

_MAX_LOGGED_BYTES = 4096
_MAX_CHANGED_BYTES = 1 << 30
_WHOLE_ELEMENTS = 4096

CallId = tuple[int, int]
"""The last step that was begun, and the call's number among those since."""


class _Outcome(NamedTuple):
    result: bytes
    buffers: BufferChanges
    """Without these, batch norm's statistics would depend on who has evaluated."""
    objects: tuple[bytes, list[Any]] | None = None
    changed_weight: str | None = None
    options: Options | None = None
    """The optimizers' options, which a scheduler may have set."""


class Once:
    def __init__(
        self,
        session: Session,
        state: RegisteredState,
        worker: Worker,
        sync: SyncMethod,
        checks: Checks,
    ) -> None:
        self._session = session
        self._state = state
        self._worker = worker
        self._sync = sync
        self._checks = checks
        self._is_under_way = False
        self._changed_weight: str | None = None
        self._made_that_call = False  # The one that changed that weight.

    def begin_step(self, number: int) -> None:
        self._state.internal["last_call"] = (number, 0)

    def check_returned(self) -> None:
        if self._is_under_way:
            raise RuntimeError(
                "a call of once has not returned. Its function cannot use the Replica, and must "
                "catch its own exceptions if the program is to go on"
            )

    def agree_on(self, function: Callable[[], Any], is_in_loop: bool) -> bytes:
        """Returns the function's result, pickled."""
        session, rounds = self._session, self._session.rounds
        self._sync.finish_round()
        internal = self._state.internal
        step, count = internal.get("last_call", (internal["completed"], 0))
        call = internal["last_call"] = (step, count + 1)
        own: list[bytes] = []
        outcomes: list[bytes] = []
        while not outcomes:
            digest = self._sync.sampled_digest() if self._changed_weight is None else lambda: 0
            rounds.begin(Round(RoundKind.ONCE, digest, own.copy, dealt=True))
            while not isinstance(task := rounds.next_task(), Commit):
                if task.share == 0:
                    own.append(pickle.dumps(tuple(self._call(function, call, is_in_loop))))
                rounds.computed(took_work=task.share == 0)
            outcomes = [outcome for note in task.notes for outcome in note]
        outcome, has_called = _Outcome(*pickle.loads(outcomes[0])), bool(own)
        self._state.buffers.apply(outcome.buffers, self._worker.gradients.device)
        if outcome.objects is not None and not has_called:
            head, parts = outcome.objects
            restore_objects(self._state, head, [from_builtins(part, CPU) for part in parts])
        if outcome.options is not None and not has_called:
            self._state.optimizers.set_options(outcome.options)
        if weight := next(filter(None, session.all_gather(outcome.changed_weight)), None):
            self._changed_weight, self._made_that_call = weight, has_called
        self._worker.seed("after once", internal["completed"], count + 1)
        return outcome.result

    @property
    def has_changed_weights(self) -> bool:
        return self._changed_weight is not None

    def check_weights(self) -> None:
        """Called before a step. After the last step a function may change the weights."""
        if self._changed_weight is not None:
            raise RuntimeError(
                f"{self._changed_weight} changed inside once, and so on one replica alone; change "
                "it on all, outside once, as by an optimizer's eval() before and train() after"
            )

    def _call(self, function: Callable[[], Any], call: CallId, is_in_loop: bool) -> _Outcome:
        session, state, step = self._session, self._state, self._state.internal["completed"]
        membership, rerun = session.membership, session.membership.directions.rerun
        if rerun is not None and call in rerun.results:
            return _Outcome(pickle.dumps(rerun.results[call][session.rank]), BufferChanges())

        position, membership.position = membership.position, Position(step, in_once=True)
        if not self._made_that_call:
            self.check_weights()
        session.participant.suspend_deadline(True)
        self._is_under_way = True
        # Between two syncs each replica's state is its own.
        watch = _Watch(state) if self._sync.is_every_step or not is_in_loop else None
        with self._checks.in_once(), state.keeping_modes():
            self._worker.seed("once", step, call[1])
            result = pickle.dumps(value := function())
        state.attributes.changes_of_forward(in_full=True)
        outcome = _Outcome(result, BufferChanges())
        if watch is not None:
            outcome = watch.outcome(result, self._sync.is_every_step)
        self._is_under_way = False
        is_plain = not any(outcome[1:]) and len(result) <= _MAX_LOGGED_BYTES and _is_json(value)
        gathered = session.all_gather([value] * is_plain)  # The other ranks may still be at it.
        if all(gathered) and self._sync.is_every_step:
            session.report(Called(*call, [value for (value,) in gathered]))
        session.participant.suspend_deadline(False)
        membership.position = position
        return outcome


class _Watch:
    """Finds what a function changes, which the other replicas have to take over."""

    def __init__(self, state: RegisteredState) -> None:
        self._state = state
        self._objects = fingerprints_of_plain_objects(state)
        self._buffers = state.buffers.read()
        self._weights = self._sample_weights()
        self._options = state.optimizers.options()

    def outcome(self, result: bytes, are_replicas_alike: bool) -> _Outcome:
        state, now = self._state, self._sample_weights()
        weight = next(
            (k for k, old in self._weights.items() if not _same(old, now.get(k, []))), None
        )
        if not are_replicas_alike:
            return _Outcome(result, BufferChanges(), None, weight)
        objects = None
        if changed := dict(fingerprints_of_plain_objects(state).items() - self._objects.items()):
            snapshot = state.snapshot_of(sorted(changed))
            if snapshot.size > _MAX_CHANGED_BYTES:
                raise RuntimeError(
                    f"{state.label(min(changed))} changed inside once, and is too large to send to "
                    "the other replicas; change it on all, outside once"
                )
            objects = snapshot.head, [to_builtins(part.cpu()) for part in snapshot.parts()]
        buffers, options = state.buffers.changed_in_place(self._buffers), state.optimizers.options()
        options = {
            place: each for place, each in options.items() if each != self._options.get(place)
        }
        return _Outcome(result, buffers, objects, weight, options or None)

    def _sample_weights(self) -> dict[str, list[torch.Tensor]]:
        return {
            name: [_sample(part) for part in plain_parts(parameter)]
            for name, parameter in self._state.parameters.by_name.items()
        }


def _sample(part: torch.Tensor) -> torch.Tensor:
    """A change that a function undoes may leave rounding errors in a few elements."""
    return as_bytes((part if part.numel() <= _WHOLE_ELEMENTS else sample_of(part)).clone())


def _same(old: list[torch.Tensor], new: list[torch.Tensor]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(torch.equal(a, b.to(a.device)) for a, b in pairs)


def _is_json(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False
