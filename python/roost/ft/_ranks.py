"""The procs of one replica, as torch.distributed knows them."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist

from roost.ft._gradients import Gradients
from roost.ft._probe import probe_sums
from roost.ft._tensors import as_bytes, is_distributed, local_part


class Ranks:
    def __init__(self, data_group: Any, gradients: Gradients) -> None:
        has_peers = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if has_peers else 0
        self.size = dist.get_world_size() if has_peers else 1
        if data_group is None and self.size > 1:
            raise ValueError(
                f"a replica of {self.size} procs needs data_group, the ranks that see different "
                "data; under FSDP2 alone that is torch.distributed.group.WORLD"
            )
        self._group = data_group.get_group() if hasattr(data_group, "get_group") else data_group
        if not (self._group is None or isinstance(self._group, dist.ProcessGroup)):
            raise TypeError("data_group takes a process group, or a device mesh of one dimension")
        self.data_peers = [0] if data_group is None else dist.get_process_group_ranks(self._group)
        self.data_rank = self.data_peers.index(self.rank)
        self._gradients = gradients
        self._unaveraged = [
            index
            for index, parameter in enumerate(gradients.parameters)
            if len(self.data_peers) > 1 and not self._spans_data_peers(parameter)
        ]

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def align(self, model: torch.nn.Module) -> None:
        """As DDP does, so that data ranks may be seeded differently. FSDP2's parts stay."""
        if len(self.data_peers) == 1:
            return
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            local = local_part(tensor)
            is_plain = local.layout == torch.strided and local.device == self._gradients.device
            if is_plain and local.numel() > 0 and not self._spans_data_peers(tensor):
                copy = local.clone(memory_format=torch.contiguous_format)
                dist.broadcast(as_bytes(copy), self.data_peers[0], group=self._group)
                if not torch.equal(local, copy):  # An expanded tensor cannot be written.
                    local.copy_(copy)

    def probe_sums(self) -> int | None:
        if self.size <= 2:  # Two addends have one sum.
            return None
        return probe_sums(self._group, self._gradients.with_frozen, self._gradients.device)

    def average_rest(self, total: torch.Tensor) -> None:
        """FSDP2 has averaged its own parameters over the data group. This does the others."""
        offsets = self._gradients.offsets
        pieces = [total[offsets[index] : offsets[index + 1]] for index in self._unaveraged]
        for piece in [total] if len(pieces) == len(offsets) - 1 else pieces:
            dist.all_reduce(piece, group=self._group)
            piece.div_(len(self.data_peers))

    def _spans_data_peers(self, parameter: Any) -> bool:
        if not is_distributed(parameter):
            return False
        return set(self.data_peers) <= set(parameter.device_mesh.mesh.flatten().tolist())
