"""Finds out in which order torch adds between a replica's ranks, by letting it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from roost import _core
from roost.ft._tensors import full_digest

# NCCL chooses by size too. Gloo does not.
_FLOATS_PER_RANK = {"cpu": (1 << 10,), "cuda": (1 << 8, 1 << 14, 1 << 18, 1 << 22)}


def probe_sums(data_group: Any, parameters: Iterable[Any], device: torch.device) -> int | None:
    """A digest of sums whose bits depend on their order, or None where there is but one order.

    All ranks of the replica call it, and get the same.
    """
    meshes = dict.fromkeys(p.device_mesh for p in parameters if hasattr(p, "device_mesh"))
    groups = dict.fromkeys([data_group, *(g for mesh in meshes for g in mesh.get_all_groups())])
    digests = [_probe(group, device) for group in groups if dist.get_world_size(group) > 2]
    by_rank: list[list[int]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, digests)
    return _core.hash_of([each for own in by_rank for each in own]) if any(by_rank) else None


def _probe(group: Any, device: torch.device) -> int:
    ranks, sums = dist.get_world_size(group), []
    for count in _FLOATS_PER_RANK[device.type]:
        # By integers, so that the addends are the same under any torch and on any device.
        index = torch.arange(min(count * ranks, 1 << 25) // ranks * ranks, device=device)
        mixed = (index + dist.get_rank() * 7_919) ** 2 % 1_000_003 * 48_271 % (1 << 24)
        addends = ((mixed - (1 << 23)) * (1 << (mixed % 7))).float()
        part = addends.new_empty(len(addends) // ranks)
        dist.reduce_scatter_tensor(part, addends, group=group)
        dist.all_reduce(addends, group=group)
        sums.append(full_digest([part, addends]))
    return _core.hash_of(sums)
