"""The copies that a process keeps of the weights that it has published."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from roost import _core
from roost.actor import Actor, Port, ProcMesh, endpoint, this_proc
from roost.tensor._blocks import Piece, bytes_of, expose_memory, withdraw
from roost.tensor._publishing.versions import Entry, Manifest

_ALIGNMENT = 64

Pieces = dict[str, tuple[Piece, tuple[int, ...]]]
Key = tuple[int, int, int]
"""The ids of the Weights and of the actor, and the stage."""


class Sentinel(Actor):
    """Belongs to a publisher, and so ends with it, however busy that is."""

    @endpoint(explicit_response_port=True)
    def watch(self, port: Port[None]) -> None:
        """Never replies, so the call ends when this actor does."""


class Address(NamedTuple):
    """How the registry reaches a publisher."""

    id: int
    key: Key
    proc: ProcMesh
    sentinel: Sentinel


class _Copy(NamedTuple):
    arena: torch.Tensor
    manifest: Manifest


class Publisher:
    """One actor's copies for one Weights."""

    def __init__(self, key: Key) -> None:
        proc = this_proc()
        self.address = Address(_core.random_id(), key, proc, proc.spawn("publisher", Sentinel))
        self.copies: dict[int, _Copy] = {}
        self.latest: int | None = None
        self._spare: list[torch.Tensor] | None = []  # None once the actor has ended.

    def copy(
        self, pieces: Pieces, version: int, stage: int, stages: int, device: torch.device
    ) -> None:
        entries, size = _lay_out(pieces)
        arena = self._arena(max(size, 1), device)
        for tensor, slot in _slots(pieces, entries, arena):
            slot.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        # Fresh pages are slow, so the memory is used again, once no reader can reach it any more.
        memory = dataclasses.replace(bytes_of(arena), writable=False)
        weakref.finalize(memory, self._recycle, arena).atexit = False
        self.copies[version] = _Copy(arena, Manifest(stage, stages, entries, expose_memory(memory)))

    def has_same(self, pieces: Pieces, version: int) -> bool:
        arena, manifest = self.copies[version]
        return _lay_out(pieces)[0] == manifest.entries and all(
            torch.equal(slot, tensor.to(slot.device).contiguous().view(-1).view(torch.uint8))
            for tensor, slot in _slots(pieces, manifest.entries, arena)
        )

    def drop(self, versions: Iterable[int]) -> None:
        for version in versions:
            if (copy := self.copies.pop(version, None)) is not None:
                withdraw(*copy.manifest.buffer)

    def _recycle(self, arena: torch.Tensor) -> None:
        if (spare := self._spare) is not None:
            spare.append(arena)

    def _arena(self, size: int, device: torch.device) -> torch.Tensor:
        spares = self._spare
        while spares:
            if len(spare := spares.pop()) == size and spare.device.type == device.type:
                return spare
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=device)


_publishers: dict[Key, Publisher] = {}


def publisher_for(key: Key) -> Publisher:
    return _publishers.get(key) or _publishers.setdefault(key, Publisher(key))


def free_copies(key: Key, publisher_id: int, versions: set[int]) -> None:
    """The registry has this run in the proc of a publisher that has ended."""
    if (publisher := _publishers.get(key)) is not None and publisher.address.id == publisher_id:
        publisher._spare = None
        publisher.drop(versions)
        if not publisher.copies:
            del _publishers[key]


def _lay_out(pieces: Pieces) -> tuple[dict[str, Entry], int]:
    entries, size = {}, 0
    for name, ((tensor, block), shape) in pieces.items():
        entries[name] = Entry(shape, block, str(tensor.dtype).removeprefix("torch."), size)
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return entries, size


def _slots(
    pieces: Pieces, entries: Mapping[str, Entry], arena: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for name, ((tensor, _), _) in pieces.items():
        yield tensor, arena[entries[name].offset :][: tensor.nbytes]
