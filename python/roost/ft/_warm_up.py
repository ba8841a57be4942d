"""A pass that counts for nothing, so that a joiner has compiled before it takes its snapshot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from roost.ft._buffers import MAX_BUFFER_BYTES
from roost.ft._state import RegisteredState, Snapshot
from roost.ft._tensors import as_bytes, full_digest, local_part, sampled_digest
from roost.ft._worker import Worker


def run_warm_up(
    loss_of: Callable[[Any], Any],
    worker: Worker,
    state: RegisteredState,
    reseed: Callable[[], None],
) -> None:
    """It leaves the model and the state as they were, or else raises."""
    gradients = worker.gradients

    def fingerprints() -> dict[str, object]:
        reseed()  # The state may hold a generator's, and all ranks are to go on from the same.
        return _fingerprints(state, gradients.with_frozen)

    batch = worker.source.load(0, worker.key(0))[0]
    gradients.clear()
    # A state_dict that differs at each call, as one with the time does, tells nothing.
    before = dict(fingerprints().items() & fingerprints().items())
    with state.keeping_modes(), contextlib.ExitStack() as modules:
        for name, module in state.model.named_modules():
            modules.enter_context(_keeping_buffers(name or "the model", module))
        loss = loss_of(batch)
        if any(parameter.grad is not None for parameter in gradients.parameters):
            raise RuntimeError("warm_up has called backward; let it only give the loss")
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
            raise TypeError(f"warm_up must give a loss that requires a gradient, not {loss!r:.80}")
        torch.autograd.backward(loss)
    gradients.clear()
    for name, after in fingerprints().items():
        if before.get(name, after) != after:
            raise RuntimeError(f"warm_up has changed {name}; let it only give the loss")


def _fingerprints(state: RegisteredState, weights: Sequence[torch.Tensor]) -> dict[str, object]:
    """Versions show a change to a few elements, and digests one that goes through `.data`."""

    def of(snapshot: Snapshot) -> object:
        return snapshot.head, snapshot.versions(), tuple(map(_digest, snapshot.tensors))

    # These first, since torch's `get_optimizer_state_dict` takes a step at its first call.
    objects = {f"state[{name!r}]": of(state.snapshot_of(name)) for name in state.objects}
    entries = state.model.state_dict()
    extras = [value for name, value in entries.items() if name.endswith("_extra_state")]
    return {
        "the model's weights": tuple(map(_digest, weights)),
        # Apart, since it does so at each call for an optimizer without state.
        "some of the model's weights": tuple(each._version for each in weights),
        "the names in the model's state_dict": tuple(entries),
        "the model's extra state": of(Snapshot(extras)),
        **objects,
    }


def _digest(tensor: torch.Tensor) -> int:
    return (full_digest if tensor.nbytes <= MAX_BUFFER_BYTES else sampled_digest)([tensor])


@contextlib.contextmanager
def _keeping_buffers(module_name: str, module: torch.nn.Module) -> Iterator[None]:
    """Those in its state_dict. The copies are on the host, since a GPU may have no room."""
    caches = module._non_persistent_buffers_set
    kept = [
        (name, buffer, buffer.data, local_part(buffer).to("cpu", copy=True))
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in caches
    ]
    flags = {k: v for k, v in vars(module).items() if isinstance(v, int) and k != "training"}
    yield
    for name, buffer, memory, contents in kept:
        is_there = module._buffers[name] is buffer
        if is_there and _has_contents(buffer, contents):
            continue
        # Such a flag or length may say that the buffer has been filled.
        if flag := next((k for k, v in flags.items() if vars(module).get(k) != v), None):
            raise RuntimeError(
                f"warm_up has changed the buffer {name} of {module_name} together with its "
                f"attribute {flag}, which cannot be undone; run one batch through the model before "
                "making the Replica, or make that a buffer too"
            )
        module._buffers[name], buffer.data = buffer, memory
        if not _has_contents(buffer, contents):
            local_part(buffer).copy_(contents)


def _has_contents(buffer: torch.Tensor, contents: torch.Tensor) -> bool:
    now = local_part(buffer).cpu()
    is_alike = (now.shape, now.dtype) == (contents.shape, contents.dtype)
    return is_alike and torch.equal(as_bytes(now.to_dense()), as_bytes(contents.to_dense()))
