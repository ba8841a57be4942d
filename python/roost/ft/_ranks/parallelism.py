"""Tells how each tensor is spread over a replica's data ranks, or else refuses."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist

from roost.ft._ranks.graph import Graph

IGNORED = "_ddp_params_and_buffers_to_ignore"
# As Megatron-LM, DeepSpeed, fairseq, Tutel and FastMoE mark their experts.
_MARKS = {"allreduce": False, "expert": True, "skip_allreduce": True, "dp_comm": "none"}
_COMMUNICATES = re.compile("all_?reduce|all_?gather|reduce_?scatter|ParallelRegion", re.IGNORECASE)


def is_marked_as_own(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> bool:
    marks = getattr(tensor, "__dict__", {})
    is_marked = any(key in marks and marks[key] == value for key, value in _MARKS.items())
    return is_marked or name in getattr(model, IGNORED, ())


def under_fsdp2(modules: Mapping[str, torch.nn.Module]) -> set[int]:
    """Returns the ids of the parameters that FSDP2 manages."""
    return {
        id(parameter)
        for module in modules.values()
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)
        for parameter in module.parameters()
    }


def check_fsdp2_averages(group: Any, size: int) -> None:
    """On the CPU. Gloo in some versions of torch gives the sum where FSDP2 asks for the mean."""
    if torch.__version__ < "2.11":
        dist.reduce_scatter_tensor(
            mean := torch.zeros(1), torch.ones(size), dist.ReduceOp.AVG, group
        )
        if mean > 1.5:
            raise RuntimeError(
                f"under torch {torch.__version__}, FSDP2 on the CPU adds the ranks' gradients up "
                "where it should average them; install torch 2.11 or later"
            )


def summed_over(name: str, tensor: Any, peers: Collection[int], has_fsdp2: bool) -> int | None:
    """Returns over how many data ranks a DTensor's gradient is summed rather than averaged.

    It is None if each data rank has a mesh of its own.
    """
    mesh = tensor.device_mesh
    inside = set(peers).intersection(mesh.mesh.flatten().tolist())
    if len(inside) == 1:
        return None
    if len(inside) < len(peers):
        raise ValueError(
            f"{name} is spread over the ranks {sorted(inside)}, which are only some of "
            f"data_group's {list(peers)}. Leave tensor parallel ranks out of data_group; for "
            "FSDP2, give fully_shard a mesh of all data ranks, which may have two dimensions"
        )
    placements = tensor.placements
    # FSDP2 replicates over the first of two dimensions, and shards over the next.
    fsdp2s = has_fsdp2 * (1 + (len(placements) > 1 and placements[0].is_replicate()))
    count = 1
    for dimension in range(fsdp2s, mesh.ndim):
        place: list[Any] = list(mesh.get_coordinate())
        place[dimension] = slice(None)
        line = inside.intersection(mesh.mesh[tuple(place)].tolist())
        are_experts = tensor.ndim >= 3 and placements[dimension].is_shard(0)
        if len(line) > 1 and not are_experts:
            raise ValueError(
                f"{name} is tensor parallel over the ranks {sorted(line)}, which need the same "
                "batch, but data_group gives each another. Name only ranks that see different "
                "data: a mesh's data dimension, or if there is none a group of this rank alone"
            )
        count *= len(line)
    return count


def refuse_unmarked(graph: Graph, averaged: Mapping[int, str], differed: Collection[str]) -> None:
    """`differed` has those that were not alike on the data ranks, although their seeds were."""
    names = [averaged[each] for each in graph.behind_all_to_all if each in averaged]
    why = "gets its inputs from other ranks by an all-to-all, as an expert does"
    if not names and any(map(_COMMUNICATES.search, graph.operations)):
        names = list(differed)
        why = "differed between ranks that communicate and were seeded alike, as a shard does"
    if names:
        raise RuntimeError(
            f"{min(names)} {why}, but Roost would make it the same on all ranks of data_group. "
            f"List the names of what each rank has for itself in model.{IGNORED}, as for DDP, or "
            "set that to [] if there is nothing. Leave tensor parallel ranks out of data_group"
        )
