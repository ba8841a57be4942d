"""How much memory a trainer needs, worked out without taking any."""

from __future__ import annotations

import itertools
import logging
import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from roost._run.settings import JobSettings
from roost.train._model import blocks_of, hollow_model
from roost.train._settings import TrainSettings
from roost.train._sources import ModelSource

_FP32 = 4


def estimate(
    source: ModelSource, settings: TrainSettings, job: JobSettings, half: torch.dtype | None
) -> dict[str, int | None]:
    """Bytes on one proc's device, by their use. None is unknown."""
    model, procs = hollow_model(source).train(), job.procs_per_replica
    copy = _FP32 * source.parameters // procs
    blocks = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model)]
    outside = source.parameters - sum(blocks)
    largest = max(each.numel() for each in model.parameters())
    usual, worst = _gradient_copies(settings.shares, job)
    # FSDP2 has two blocks and all that is outside them whole, and their gradients.
    passing = 2 * (outside + 2 * max(blocks, default=0)) if procs > 1 else 2 * largest
    gathered = half if procs > 1 else None
    return {
        "weights": copy,
        "AdamW's moments": 2 * copy,
        "sums of gradients": usual * copy,
        "more of those, after a fault": (worst - usual) * copy,
        "layers in use, and their gradients": (gathered or torch.float32).itemsize * passing
        + copy * (procs > 1),
        "activations": _activations(model, settings, half, gathered),
    }


def _gradient_copies(shares: int, job: JobSettings) -> tuple[int, int]:
    if job.sync != "step":
        return (4, 4) if job.sync == "diloco" else (3, 3)

    def held(first: int, count: int) -> int:
        """The most subtrees of the fixed tree that wait to be added, with the share in hand."""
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
    model: Any, settings: TrainSettings, half: torch.dtype | None, gathered: torch.dtype | None
) -> int | None:
    """What autograd saves of a forward pass on fake tensors."""
    saved: list[dict[int, int]] = [{}]  # Outside the blocks, and then in each.
    current = saved[0]

    def enter(*_: object) -> None:
        nonlocal current
        saved.append(current := {})

    def leave(*_: object) -> None:
        nonlocal current
        current = saved[0]

    def note(tensor: torch.Tensor) -> torch.Tensor:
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
                torch.autograd.graph.saved_tensors_hooks(note, lambda each: each),
                torch.autocast("cpu", half, enabled=half is not None),
            ):
                logits = torch.func.functional_call(model, state, (), inputs).logits
    except Exception:  # Some models look at values.
        return None
    outside, *inside = (sum(each.values()) for each in saved)
    if settings.activation_checkpointing and inside:
        width = model.get_input_embeddings().weight.shape[1]
        inside = [max(inside), len(inside) * math.prod(shape) * width * _FP32]
    # The logits, their logarithms, and the gradients of both.
    return int(outside + sum(inside) + 4 * _FP32 * logits.numel())
