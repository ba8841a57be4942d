"""Estimates how much memory a trainer needs, without allocating any."""

from __future__ import annotations

import itertools
import logging
import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from roost._run.settings import JobSettings
from roost.train._models.build import blocks_of, meta_model
from roost.train._models.sources import ModelSource
from roost.train._settings import TrainSettings

_FP32 = 4


def estimate_memory(
    source: ModelSource, settings: TrainSettings, job: JobSettings, autocast: torch.dtype | None
) -> dict[str, int | None]:
    """Returns the bytes on one proc's device for each use, or None where they are unknown."""
    model, procs = meta_model(source).train(), job.procs_per_replica
    copy = _FP32 * source.parameters // procs
    blocks = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model)]
    outside = source.parameters - sum(blocks)
    largest = max(each.numel() for each in model.parameters())
    usual, worst = _gradient_copies(settings.shares, job)
    # FSDP2 holds two whole blocks at a time, all that is outside the blocks, and their gradients.
    in_use = 2 * (outside + 2 * max(blocks, default=0)) if procs > 1 else 2 * largest
    gathered = autocast if procs > 1 else None
    return {
        "weights": copy,
        "AdamW's moments": 2 * copy,
        "sums of gradients": usual * copy,
        "more of those, after a fault": (worst - usual) * copy,
        "layers in use, and their gradients": (gathered or torch.float32).itemsize * in_use
        + copy * (procs > 1),
        "activations": _activations(model, settings, autocast, gathered),
    }


def _gradient_copies(shares: int, job: JobSettings) -> tuple[int, int]:
    """Returns how many copies of the gradients a proc holds: usually, and after a fault."""
    if job.sync != "step":
        return (4, 4) if job.sync == "diloco" else (3, 3)

    def held(first: int, count: int) -> int:
        """Counts the most partial sums that wait to be added at once, with the current share."""
        subtrees: list[int] = []
        most = 0
        for share in range(first, first + count):
            most, size = max(most, len(subtrees) + 1), 1
            while subtrees and subtrees[-1] == size and (share + 1) % (2 * size) == 0:
                size += subtrees.pop()
            subtrees.append(size)
        return most

    def among(replicas: int) -> int:
        starts = [shares * each // replicas for each in range(replicas + 1)]
        return 1 + max(held(a, b - a) for a, b in itertools.pairwise(starts))

    usual = among(job.replicas)
    if job.batch == "elastic" or job.replicas == 1:
        return usual, usual
    # In the step of the fault, a survivor holds its own sums while it computes the lost shares.
    return usual, max(usual + 1, among(job.replicas - 1))


def _activations(
    model: Any, settings: TrainSettings, autocast: torch.dtype | None, gathered: torch.dtype | None
) -> int | None:
    """Adds up what autograd saves in a forward pass on fake tensors."""
    saved: list[dict[int, int]] = [{}]  # The first is for all outside the blocks.
    current = saved[0]

    def enter(*_: object) -> None:
        nonlocal current
        saved.append(current := {})

    def leave(*_: object) -> None:
        nonlocal current
        current = saved[0]

    def on_save(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            current[storage._cdata] = storage.nbytes()
        return tensor

    for block in blocks_of(model):
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
    shape = settings.share_size, settings.seq_len
    logging.getLogger(FakeTensorMode.__module__).disabled = True  # It logs what it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            state = {
                name: torch.empty(each.shape, dtype=gathered, requires_grad=True)
                for name, each in model.named_parameters()
            }
            weights = {each.untyped_storage()._cdata for each in state.values()}
            inputs = {"input_ids": torch.zeros(shape, dtype=torch.long), "use_cache": False}
            with (
                torch.autograd.graph.saved_tensors_hooks(on_save, lambda each: each),
                torch.autocast("cpu", autocast, enabled=autocast is not None),
            ):
                logits = torch.func.functional_call(model, state, (), inputs).logits
    except Exception:  # Some models read values, which fake tensors lack.
        return None
    outside, *inside = (sum(each.values()) for each in saved)
    if settings.activation_checkpointing and inside:
        width = model.get_input_embeddings().weight.shape[1]
        inside = [max(inside), len(inside) * math.prod(shape) * width * _FP32]
    # The loss adds the logits, their log-softmax, and the gradients of both.
    return int(outside + sum(inside) + 4 * _FP32 * logits.numel())
