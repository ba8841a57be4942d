"""One whole copy of the model, and its part in the job."""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost import _core
from roost._launch.events import Committed, Joined, Position
from roost._launch.membership import take_membership
from roost.ft._errors import error_for
from roost.ft._gradients import GradientLayout
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._state import Snapshot, check_registered, restore
from roost.ft._step import Share, ShareKey, Step, StepOutcome, merge_notes

_MAX_SKIPPED_IN_A_ROW = 20
_SIGNAL_CHECK_SECONDS = 0.25
_OWN_STATE = "<roost>"


class Replica:
    """Joins the job, and returns once `model` and `state` hold the job's newest state.

    Under `roost run` it is one of several; in a plain process it is alone, and gives the same bits.

    Args:
        model: its gradients are averaged, and its `state_dict` heals peers.
        state: all else that a peer needs to go on: dicts, and objects with `state_dict`.
        shares: how many pieces each step's batch has. It decides the bits.
        data: gives `share.batch`, from the key alone.
        seed: the random generators are seeded from it for each share.
        batch: "exact": every step sums all its shares.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        state: Mapping[str, Any] | None = None,
        *,
        shares: int,
        data: Callable[[ShareKey], Any] | None = None,
        seed: int = 0,
        batch: str = "exact",
    ) -> None:
        if batch != "exact":
            raise ValueError(f"batch must be 'exact', not {batch!r}")
        if not 1 <= operator.index(shares) <= _core.MAX_SHARES:
            raise ValueError(f"shares must be from 1 to {_core.MAX_SHARES}, not {shares}")
        if not isinstance(state, Mapping | None):
            raise TypeError("state takes a dict of names, such as {'optimizer': optimizer}")
        if data is not None and not callable(data):
            raise TypeError("data takes a function that gives a share's batch from its ShareKey")
        self._model = model
        self._state = dict(state or {})
        check_registered(self._state)
        self._shares = operator.index(shares)
        self._data = data
        self._seed = operator.index(seed)
        self._layout = GradientLayout(model)
        # Healed along with the user's state.
        self._own_state = {"skipped_in_a_row": 0}
        self._state[_OWN_STATE] = self._own_state
        self._step: Step | None = None

        self._membership = take_membership(self._shares)
        self._participant = self._membership.participant = _core.Participant(
            view_store=os.fsencode(self._membership.view_store),
            token=self._membership.token,
            replica=self._membership.replica,
            incarnation=self._membership.incarnation,
            shares=self._shares,
            floats=self._layout.floats,
            settings=self._settings(),
        )
        self._completed = self._join()

    @property
    def run_id(self) -> str:
        """The same on all replicas of a job, and across their restarts."""
        return self._membership.run_id

    @property
    def completed(self) -> int:
        """The number of the last step that was committed."""
        return self._completed

    def steps(self, total: int | None = None) -> Iterator[Step]:
        """The steps after `completed`, up to number `total`."""
        while total is None or self._completed < total:
            if self._step is not None:
                self._step._committed()
            # Taken here, before the loop's body can change anything, since a joiner starts here.
            snapshot = Snapshot(self._model, self._state)
            self._step = Step(self._completed + 1, functools.partial(self._run, snapshot))
            self._membership.position = Position(self._step.number)
            seed_generators(derive_seed(self._seed, "before", self._step.number))
            yield self._step

    def _settings(self) -> list[tuple[str, str]]:
        """What must match on all replicas for their bits to."""
        return [
            ("the seed", str(self._seed)),
            ("the number of math threads", str(torch.get_num_threads())),
            ("the version of torch", str(torch.__version__)),
            ("the CPU's instruction set", torch.backends.cpu.get_cpu_capability()),
            ("the set of names in state", str(sorted(self._state.keys() - {_OWN_STATE}))),
            *((f"parameter {name}", _describe(p)) for name, p in self._model.named_parameters()),
        ]

    def _next_turn(self) -> object:
        while isinstance(turn := self._participant.next_turn(_SIGNAL_CHECK_SECONDS), _core.Idle):
            pass
        if isinstance(turn, _core.Dismissal):
            raise error_for(turn)
        return turn

    def _join(self) -> int:
        size, donors = 0, []
        while isinstance(turn := self._next_turn(), _core.Restore):
            parts = [from_dlpack(part) for part in turn.parts]
            restore(self._model, self._state, parts)
            self._participant.restored()
            size, donors = sum(part.nbytes for part in parts), [turn.donor]
        assert isinstance(turn, _core.Begin)
        self._membership.position = Position(turn.step, committed=True)
        self._membership.report(
            Joined(self._membership.replica, turn.step, size, donors, self._shares)
        )
        return turn.step

    def _run(self, snapshot: Snapshot, step: Step) -> Iterator[Share]:
        numbers = range((step.number - 1) * self._shares, step.number * self._shares)
        snapshot.check_unchanged()
        while not isinstance(turn := self._next_turn(), _core.Commit):
            if isinstance(turn, _core.Offer):
                self._participant.offer(snapshot.parts())
                continue
            assert isinstance(turn, _core.Compute)
            number = numbers[turn.share]
            self._membership.position = Position(step.number, number)
            key = ShareKey(number, 0, derive_seed(self._seed, number, 0))
            self._layout.clear()
            seed_generators(key.seed)
            share = Share(key, None if self._data is None else self._data(key))
            yield share
            snapshot.check_unchanged()
            absent = self._layout.move_into(_floats(self._participant.share_vector()))
            self._participant.computed(turn.share, share._close(absent, self._layout.fingerprint()))
        self._commit(step, numbers, turn)

    def _commit(self, step: Step, numbers: range, commit: _core.Commit) -> None:
        self._membership.position = Position(step.number, committed=True)
        note = merge_notes(commit.notes)
        self._layout.clear()
        total = _floats(self._participant.result())
        skipped = not self._layout.install_mean(total, note.weight, set(note.absent))
        metrics = {"loss": math.nan} | {
            name: s / weight for name, (s, weight) in note.metrics.items()
        }
        step._outcome = StepOutcome(metrics, numbers, commit.leader, skipped)
        self._completed = commit.step
        # Or the generators would be left as this replica's last share happened to leave them.
        seed_generators(derive_seed(self._seed, "after", step.number))
        self._membership.report(
            Committed(
                self._membership.replica,
                commit.step,
                metrics["loss"],
                note.weight,
                commit.replicas,
                numbers,
                skipped,
            )
        )
        in_a_row = self._own_state["skipped_in_a_row"] + 1 if skipped else 0
        self._own_state["skipped_in_a_row"] = in_a_row
        if in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient has not been finite for {in_a_row} steps in a row; "
                "lower the learning rate, or look for bad data"
            )


def _describe(parameter: torch.Tensor) -> str:
    strides = "" if parameter.is_contiguous() else f" with strides {list(parameter.stride())}"
    frozen = "" if parameter.requires_grad else " frozen"
    return f"{list(parameter.shape)} {parameter.dtype}{strides}{frozen}"


def _floats(vector: Any) -> torch.Tensor:
    return from_dlpack(vector).view(torch.float32)
