"""A sampler that splits a data set among all ranks of all groups."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.utils import data

__all__ = ["DistributedSampler"]


class DistributedSampler(data.DistributedSampler[Any]):
    """The shards are fixed, so that of a group goes untrained while it is down.

    `group_rank` and `num_replicas` are this rank and the number of ranks within its group.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        replica_rank: int,
        num_replica_groups: int,
        group_rank: int | None = None,
        num_replicas: int | None = None,
        **kwargs: Any,
    ) -> None:
        rank = dist.get_rank() if group_rank is None else group_rank
        ranks = dist.get_world_size() if num_replicas is None else num_replicas
        self.global_rank = replica_rank * ranks + rank
        self.global_world_size = num_replica_groups * ranks
        super().__init__(dataset, self.global_world_size, self.global_rank, **kwargs)
