"""Hands versions of a model's weights from those who train it to those who use it."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from roost import _core
from roost.actor import ActorError, this_proc
from roost.actor._context import running_actor_id
from roost.tensor._blocks import Exposed, Read, elements, read_all
from roost.tensor._board import LEASE_SECONDS, Board, Held, Wish
from roost.tensor._dispatch import locally
from roost.tensor._publisher import Pieces, publisher_for
from roost.tensor._shard import Shard, piece_of
from roost.tensor._tensor import Tensor
from roost.tensor._versions import Offer

_ANSWER_SECONDS = 60
_GRACE_SECONDS = 1  # For the board's answer, however short the timeout.


class Weights:
    """Numbered versions of a state dict, which stay with their publishers until they are read.

    Make it in the controller, and send it to the actors that publish and pull. The newest version
    is kept for as long as those processes live, so make one for each model, and keep it.
    """

    def __init__(self) -> None:
        self._id = _core.random_id()
        self._board = this_proc().spawn("weights", Board)

    def publish(
        self,
        state: Mapping[str, Any],
        version: int,
        *,
        stage: int = 0,
        stages: int = 1,
        device: str | torch.device = "cpu",
    ) -> None:
        """Copies this proc's part of the tensors, and returns without waiting for any reader.

        It ignores a version before the newest whole one, unless a predecessor had published that.

        Args:
            state: tensors, DTensors and Shards. Each proc that has a part publishes it.
            stage, stages: where procs have different names, as in a pipeline.
            device: where the copy is kept.
        """
        if operator.index(version) < 0:
            raise ValueError(f"versions count from 0, so {version} is none")
        if not 0 <= stage < stages:
            raise ValueError(f"stage {stage} is not one of {stages}, which count from 0")
        publisher = publisher_for((self._id, running_actor_id(), stage))
        with locally():
            pieces = _pieces_of(state)
            if version not in publisher.copies:
                publisher.copy(pieces, version, stage, stages, torch.device(device))
            elif version == publisher.latest and not publisher.has_same(pieces, version):
                raise ValueError(
                    f"version {version} has just been published with other values; "
                    "give each state a number of its own, such as its step"
                )
        publisher.latest, offer = version, publisher.copies[version].offer
        try:
            answer = self._board.offer.call_one(version, publisher.address, offer)
            kept = answer.get(_ANSWER_SECONDS)
        except ActorError as error:
            publisher.drop([version])
            raise error.exception from None
        publisher.drop(publisher.copies.keys() - kept)

    def pull(
        self,
        state: Mapping[str, Any],
        version: int | None = None,
        *,
        at_least: int = 0,
        timeout: float = 60,
    ) -> int:
        """Fills the tensors in place from one version, by default the newest, and returns which.

        It waits up to `timeout` seconds for a version that is whole and can be read.
        """
        pieces, deadline = _pieces_of(state), _deadline(timeout)
        wish, trouble = Wish(version, at_least, True), None
        while True:
            with self._leasing() as ticket, locally():
                try:
                    number, offers = self._hold(ticket, wish, deadline)
                except (TimeoutError, LookupError) as error:
                    raise error from trouble
                for publisher, reads in _plan(pieces, offers, ticket).items():
                    try:
                        read_all(reads)
                    except (_core.RoostError, TimeoutError) as error:
                        if isinstance(error, _core.GpuError):
                            raise
                        trouble = error
                        self._board.forget.broadcast(number, publisher)
                        break
                else:
                    return number

    @contextlib.contextmanager
    def hold(self, *, at_least: int = 0, timeout: float = 60) -> Iterator[int]:
        """Gives the newest version, and keeps it for the block, so that many procs can pull it."""
        with self._leasing() as ticket:
            yield self._hold(ticket, Wish(None, at_least, False), _deadline(timeout))[0]

    @contextlib.contextmanager
    def _leasing(self) -> Iterator[int]:
        """What is held for the ticket lapses soon if this process dies."""
        ticket, is_over = _core.random_id(), threading.Event()

        def renew() -> None:
            while not is_over.wait(LEASE_SECONDS / 10):
                self._board.renew.call_one(ticket)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield ticket
        finally:
            is_over.set()
            self._board.release.call_one(ticket)

    def _hold(self, ticket: int, wish: Wish, deadline: float) -> Held:
        patience = max(deadline - time.monotonic(), 0)
        answer = self._board.hold.call_one(ticket, wish, patience)
        with contextlib.suppress(TimeoutError):
            if (held := answer.get(max(patience, _GRACE_SECONDS))) is not None:
                return held
        found = self._board.release.call_one(ticket).get(_ANSWER_SECONDS)
        if time.monotonic() < deadline:
            raise LookupError(f"version {wish.exactly} is gone ({found}); keep one with hold()")
        wanted = f"from {wish.at_least} on" if wish.exactly is None else wish.exactly
        raise TimeoutError(f"no whole version {wanted} came in time: {found}")


def _deadline(timeout: float) -> float:
    if not 0 <= timeout < math.inf:
        raise ValueError(f"the timeout must be a finite number of seconds, not {timeout}")
    return time.monotonic() + timeout


def _pieces_of(state: Mapping[str, Any]) -> Pieces:
    if not isinstance(state, Mapping):
        raise TypeError(f"give a state dict, not a {type(state).__name__}")
    for name, value in state.items():
        if isinstance(value, Tensor) or not isinstance(value, torch.Tensor | Shard):
            raise TypeError(
                f"{name} is a {type(value).__module__}.{type(value).__name__}, not a tensor, "
                "DTensor or Shard of this proc; for distributed tensors, call this through `remote`"
            )
    return {name: piece_of(value) for name, value in state.items()}


def _plan(pieces: Pieces, offers: Mapping[int, Offer], reader: int) -> dict[int, list[Read]]:
    """By publisher."""
    plan: dict[int, list[Read]] = {}
    for name, (target, shape) in pieces.items():
        holders = [(who, offer) for who, offer in offers.items() if name in offer.entries]
        if not holders:
            raise KeyError(f"{name} is not among the published weights")
        entries = [offer.entries[name] for _, offer in holders]
        if entries[0].shape != shape:
            raise ValueError(
                f"{name} has the shape {shape}, and is published as {entries[0].shape}"
            )
        moves = _core.Sources([entry.block for entry in entries]).reads(target.block, reader, None)
        if sum(elements(part) for _, part in moves) != elements(target.block):
            raise ValueError(f"the publishers of {name} split it in different ways")
        for index, part in moves:
            (who, offer), (_, block, dtype, offset) = holders[index], entries[index]
            host, buffer = offer.place
            source = Exposed(host, buffer, offset, block, getattr(torch, dtype))
            plan.setdefault(who, []).append(Read(source, part, target))
    return plan
