"""A pass that counts for nothing, so that a joiner has compiled before it takes its snapshot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from roost.ft._state import RegisteredState
from roost.ft._tensors import sampled_digest
from roost.ft._worker import Worker


def run_warm_up(loss_of: Callable[[Any], Any], worker: Worker, state: RegisteredState) -> None:
    gradients = worker.gradients
    modes = [(module, module.training) for module in state.model.modules()]
    buffers, objects = state.small_buffers.read(), state.snapshot_of_objects()
    weights = sampled_digest(gradients.parameters)
    gradients.clear()

    loss = loss_of(worker.source.load(0, worker.key(0))[0])
    if sampled_digest(gradients.parameters) != weights or not objects.is_same_as(
        state.snapshot_of_objects()
    ):
        raise RuntimeError("warm_up has changed the model or its state; let it only give the loss")
    if any(parameter.grad is not None for parameter in gradients.parameters):
        raise RuntimeError("warm_up has called backward; let it only give the loss")
    if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
        raise TypeError(f"warm_up must give a loss that requires a gradient, not {loss!r:.80}")
    torch.autograd.backward(loss)

    gradients.clear()
    state.small_buffers.go_back_to(buffers)
    for module, training in modes:
        module.training = training
