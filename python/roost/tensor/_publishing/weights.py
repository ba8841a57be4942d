"""The interface for publishing and pulling weights."""

from __future__ import annotations

import contextlib
import operator
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from roost import _core
from roost._common.timeouts import check_seconds
from roost.actor import ActorError, this_proc
from roost.actor._runtime import running_actor_id
from roost.tensor._blocks import Exposed, Read, elements, read_all
from roost.tensor._controller.tensor import Tensor, locally
from roost.tensor._publishing.publisher import Pieces, publisher_for
from roost.tensor._publishing.registry import LEASE_SECONDS, Held, Registry, VersionQuery
from roost.tensor._publishing.versions import Manifest
from roost.tensor._shard import Shard, piece_of

_REPLY_SECONDS = 60
_GRACE_SECONDS = 1  # For the registry's reply, however short the timeout.


class Weights:
    """Numbered versions of a state dict, which stay with their publishers until they are read.

    Make it in the controller, and send it to the actors that publish and pull. The newest version
    is kept for as long as those processes live, so make one for each model, and keep it.
    """

    def __init__(self) -> None:
        self._id = _core.random_id()
        self._registry = this_proc().spawn("weights", Registry)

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
            state: Tensors, DTensors and Shards, by name. Each proc that has a part publishes it.
            version: The number of this state, such as its step.
            stage: This proc's stage, where procs have different names, as in a pipeline.
            stages: The number of those stages.
            device: Where the copy is kept.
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
        publisher.latest, manifest = version, publisher.copies[version].manifest
        try:
            answer = self._registry.publish.call_one(version, publisher.address, manifest)
            kept = answer.get(_REPLY_SECONDS)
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
        """Fills the tensors in place from one version, and returns its number.

        Args:
            state: Tensors, DTensors and Shards, by name. They may be split in any way.
            version: The version to read, by default the newest.
            at_least: The oldest version that will do.
            timeout: The seconds to wait for a version that is whole and can be read.
        """
        pieces, deadline = _pieces_of(state), _deadline(timeout)
        query, last_error = VersionQuery(version, at_least, True), None
        while True:
            with self._leasing() as lease, locally():
                try:
                    number, manifests = self._hold(lease, query, deadline)
                except (TimeoutError, LookupError) as error:
                    raise error from last_error
                for publisher, reads in _plan(pieces, manifests, lease).items():
                    try:
                        read_all(reads)
                    except (_core.RoostError, TimeoutError) as error:
                        if isinstance(error, _core.GpuError):
                            raise
                        last_error = error
                        self._registry.forget.broadcast(number, publisher)
                        break
                else:
                    return number

    @contextlib.contextmanager
    def hold(self, *, at_least: int = 0, timeout: float = 60) -> Iterator[int]:
        """Gives the newest version, and keeps it for the block, so that many procs can pull it.

        The arguments are as for `pull`.
        """
        with self._leasing() as lease:
            yield self._hold(lease, VersionQuery(None, at_least, False), _deadline(timeout))[0]

    @contextlib.contextmanager
    def _leasing(self) -> Iterator[int]:
        """Gives a lease and renews it. What it holds is freed soon if this process dies."""
        lease, is_over = _core.random_id(), threading.Event()

        def renew() -> None:
            while not is_over.wait(LEASE_SECONDS / 10):
                self._registry.renew.call_one(lease)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield lease
        finally:
            is_over.set()
            self._registry.release.call_one(lease)

    def _hold(self, lease: int, query: VersionQuery, deadline: float) -> Held:
        timeout = max(deadline - time.monotonic(), 0)
        answer = self._registry.hold.call_one(lease, query, timeout)
        with contextlib.suppress(TimeoutError):
            if (held := answer.get(max(timeout, _GRACE_SECONDS))) is not None:
                return held
        found = self._registry.release.call_one(lease).get(_REPLY_SECONDS)
        if time.monotonic() < deadline:
            raise LookupError(f"version {query.exactly} is gone ({found}); keep one with hold()")
        wanted = f"from {query.at_least} on" if query.exactly is None else query.exactly
        raise TimeoutError(f"no whole version {wanted} came in time: {found}")


def _deadline(timeout: float) -> float:
    return time.monotonic() + check_seconds(timeout)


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


def _plan(pieces: Pieces, manifests: Mapping[int, Manifest], reader: int) -> dict[int, list[Read]]:
    """Gives the reads that fill the pieces, by publisher."""
    plan: dict[int, list[Read]] = {}
    for name, (target, shape) in pieces.items():
        holders = [
            (who, manifest) for who, manifest in manifests.items() if name in manifest.entries
        ]
        if not holders:
            raise KeyError(f"{name} is not among the published weights")
        entries = [manifest.entries[name] for _, manifest in holders]
        if entries[0].shape != shape:
            raise ValueError(
                f"{name} has the shape {shape}, and is published as {entries[0].shape}"
            )
        moves = _core.Sources([entry.block for entry in entries]).reads(target.block, reader, None)
        if sum(elements(part) for _, part in moves) != elements(target.block):
            raise ValueError(f"the publishers of {name} split it in different ways")
        for index, part in moves:
            (who, manifest), (_, block, dtype, offset) = holders[index], entries[index]
            host, buffer = manifest.buffer
            source = Exposed(host, buffer, offset, block, getattr(torch, dtype))
            plan.setdefault(who, []).append(Read(source, part, target))
    return plan
