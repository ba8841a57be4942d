"""A pass that counts for nothing, so that a joiner has compiled before it takes its snapshot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from roost.ft._state import RegisteredState
from roost.ft._tensors import local_part, sampled_digest
from roost.ft._worker import Worker


def run_warm_up(loss_of: Callable[[Any], Any], worker: Worker, state: RegisteredState) -> None:
    gradients = worker.gradients
    gradients.clear()
    with state.keeping_modes(), _keeping_buffers(state.model):
        with _refusing_changes(gradients.parameters, state):
            loss = loss_of(worker.source.load(0, worker.key(0))[0])
        if any(parameter.grad is not None for parameter in gradients.parameters):
            raise RuntimeError("warm_up has called backward; let it only give the loss")
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
            raise TypeError(f"warm_up must give a loss that requires a gradient, not {loss!r:.80}")
        torch.autograd.backward(loss)
    gradients.clear()


@contextlib.contextmanager
def _keeping_buffers(model: torch.nn.Module) -> Iterator[None]:
    """The copies are on the host, since a GPU may have no room. Caches are no part of the state."""
    places = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    ]
    kept = {
        buffer: (buffer.data, local_part(buffer).to("cpu", copy=True))
        for *_, buffer in places
        if buffer is not None
    }
    yield
    for module, name, buffer in places:
        module._buffers[name] = buffer
    for buffer, (memory, contents) in kept.items():
        buffer.data = memory
        part = local_part(buffer)
        # An expanded tensor cannot be written to, and a sparse one cannot be compared.
        if part.layout != torch.strided or not torch.equal(part.cpu(), contents):
            part.copy_(contents)


@contextlib.contextmanager
def _refusing_changes(parameters: Sequence[torch.Tensor], state: RegisteredState) -> Iterator[None]:
    weights = sampled_digest(parameters)
    # A state_dict that differs at each call, as one with the time does, tells nothing.
    steady = {
        name: snapshot
        for name in state.objects
        if (snapshot := state.snapshot_of(name)).is_same_as(state.snapshot_of(name))
    }
    yield
    if sampled_digest(parameters) != weights:
        raise RuntimeError("warm_up has changed the model's weights; let it only give the loss")
    for name, snapshot in steady.items():
        if not snapshot.is_same_as(state.snapshot_of(name)):
            raise RuntimeError(f"warm_up has changed state[{name!r}]; let it only give the loss")
