"""A pass that counts for nothing, so that a joiner has compiled before it takes its snapshot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from roost.ft._state.changes import watch_except_buffers
from roost.ft._state.registered import RegisteredState
from roost.ft._state.snapshot import Versions
from roost.ft._sync.worker import Worker


def run_warm_up(loss_of: Callable[[Any], Any], worker: Worker, state: RegisteredState) -> None:
    """It leaves the model and the state as they were, or else raises."""
    gradients = worker.gradients
    batch = worker.source.load(0, worker.key(0))[0]
    gradients.clear()
    first_change = watch_except_buffers(state)
    state.attributes.ignore_changes()
    versions, buffers = Versions(state.snapshot().aliased), state.buffers.read()
    with state.keeping_modes():
        loss = loss_of(batch)
        if any(parameter.grad is not None for parameter in gradients.parameters):
            raise RuntimeError("warm_up has called backward; let it only give the loss")
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
            raise TypeError(f"warm_up must give a loss that requires a gradient, not {loss!r:.80}")
        torch.autograd.backward(loss)
    gradients.clear()
    state.buffers.undo_changes(buffers, report=False, in_full=True)
    changed = versions.first_changed()  # It also sees a change of too few elements for a sample.
    if (label := first_change() if changed is None else state.label_of(changed)) is not None:
        raise RuntimeError(f"warm_up has changed {label}; let it only give the loss")
    worker.seed("after warm-up")
