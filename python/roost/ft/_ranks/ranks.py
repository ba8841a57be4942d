"""The procs of one replica, as torch.distributed knows them."""

from __future__ import annotations

import collections
from typing import Any

import torch
import torch.distributed as dist

from roost.ft._gradients import Gradients
from roost.ft._ranks.graph import Graph
from roost.ft._ranks.parallelism import (
    IGNORED,
    check_fsdp2_averages,
    is_marked_as_own,
    refuse_unmarked,
    summed_over,
    under_fsdp2,
)
from roost.ft._ranks.probe import probe_sums
from roost.ft._state.parameters import reorder
from roost.ft._state.registered import RegisteredState
from roost.ft._tensors import as_bytes, is_distributed, plain_parts


class Ranks:
    def __init__(self, data_group: Any, state: RegisteredState, gradients: Gradients) -> None:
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
        self._state = state
        self._gradients = gradients
        self.own: dict[str, int] = {}
        """The tensors that differ between data ranks, each with its gradient's divisor."""
        self.are_in_lockstep = False
        """All run the same backward pass, as they do without experts or stages of their own."""
        self._differed: list[str] = []

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def align(self) -> None:
        """Copies the first data rank's tensors to the others, as DDP does."""
        if len(self.data_peers) == 1:
            return
        state = self._state
        tensors = state.parameters.by_name | state.buffers.by_name()
        self._find_own(tensors)
        differed = [
            n for n in sorted(tensors.keys() - self.own) if self._broadcast_from_first(tensors[n])
        ]
        orders = {
            prefix: list(root.state_dict()) for prefix, root in state.parameters.roots.items()
        }
        gathered = self._gather((torch.initial_seed(), differed, orders))
        if len({seed for seed, _, _ in gathered}) == 1:
            self._differed = [name for _, names, _ in gathered for name in names]
        for prefix, root in state.parameters.roots.items():
            reorder(root, gathered[0][2].get(prefix, ()))
        state.parameters.refresh()
        self._gradients.lay_out()

    def check(self, graph: Graph) -> None:
        if len(self.data_peers) > 1 and not hasattr(self._state.model, IGNORED):
            names = self._state.parameters.names
            averaged = {key: name for key, name in names.items() if name not in self.own}
            refuse_unmarked(graph, averaged, self._differed)

    def probe_sums(self) -> int | None:
        if self.size <= 2:  # Two addends have one sum.
            return None
        return probe_sums(self._group, self._gradients.with_frozen, self._gradients.device)

    def average(self, total: torch.Tensor) -> None:
        """Averages the sum over the data group. FSDP2 has done so for its own parameters."""
        gradients, peers = self._gradients, len(self.data_peers)
        if peers == 1:
            return
        if self.own.keys().isdisjoint(gradients.names):
            pieces = [(piece, None) for piece in gradients.typed(total) if len(piece)]
        else:
            pieces = [
                (gradients.flat_slot(total, index), self.own.get(name))  # type: ignore[misc]
                for index, name in enumerate(gradients.names)
                if self.own.get(name) != 1
            ]
        for piece, divisor in pieces:
            if divisor is None:
                dist.all_reduce(piece, group=self._group)
            piece.div_(divisor or peers)

    def _find_own(self, tensors: dict[str, torch.Tensor]) -> None:
        peers, sharded = self.data_peers, under_fsdp2(self._state.modules)
        if sharded and self._gradients.device.type == "cpu":
            check_fsdp2_averages(self._group, len(peers))
        forms = {}
        for name, tensor in tensors.items():
            if is_distributed(tensor):
                is_buffer = name not in self._state.parameters.by_name
                if count := is_buffer or summed_over(name, tensor, peers, id(tensor) in sharded):
                    self.own[name] = count
            elif is_marked_as_own(self._state.model, name, tensor):
                self.own[name] = len(peers)
            if name not in self.own:
                forms[name] = [tuple(part.shape) for part in plain_parts(tensor)]
        everyones = self._gather(forms)
        holders = collections.Counter(name for each in everyones for name in each)
        for name, count in holders.items():
            if 1 < count < len(peers):
                raise ValueError(
                    f"{count} of the {len(peers)} ranks of data_group have {name}; give it to one "
                    "or to all, or leave the stages of a pipeline out of data_group"
                )
            if name in forms and any(each.get(name) != forms[name] for each in everyones):
                self.own[name] = len(peers)
        is_plain = all(id(tensors[name]) in sharded for name in self.own)
        self.are_in_lockstep = all(self._gather(is_plain)) and len(peers) == self.size

    def _broadcast_from_first(self, tensor: torch.Tensor) -> bool:
        """Returns whether it differed."""
        differed = False
        for local in plain_parts(tensor) if tensor.layout == torch.strided else ():
            if local.device == self._gradients.device and local.numel() > 0:
                ours = local.clone(memory_format=torch.contiguous_format)
                dist.broadcast(
                    as_bytes(copy := ours.clone()), self.data_peers[0], group=self._group
                )
                # An expanded tensor cannot be written.
                if not torch.equal(as_bytes(ours), as_bytes(copy)):
                    local.copy_(copy)
                    differed = True
        return differed

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * len(self.data_peers)
        dist.all_gather_object(values, value, group=self._group)
        return values
