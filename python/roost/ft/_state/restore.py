"""Loads a snapshot into a replica's state, in place, so that the script's references stay good."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from roost.ft._state.edits import Trust, merge, refuse_other_order
from roost.ft._state.in_place import InPlaceLoader
from roost.ft._state.optimizers import methods_of
from roost.ft._state.parameters import reorder
from roost.ft._state.registered import RegisteredState, has_state_dict, is_module
from roost.ft._state.snapshot import load_snapshot
from roost.ft._tensors import is_distributed, is_plain, plain_parts


def restore(
    state: RegisteredState, head: bytes, parts: Sequence[Any], from_peers: bool = False
) -> None:
    """Loads what `state.snapshot()` gave on a peer, or what a checkpoint holds."""
    weights, contents, internal = load_snapshot(
        *(head, parts, state.snapshot, state.references, _overwritten_on_gpu(state)),
        lent_to=(lambda whole: iter(whole[0].values())) if from_peers else None,
    )
    extras = internal.pop("beside", {})  # Checkpoints of format 1 may lack it.
    if not from_peers:
        _keep_edits(state, weights, contents, internal)
    state.attributes.restore_buffers(extras.get("other buffers", {}), state.device)
    state.buffers.restore(extras.get("buffers", {}), extras.get("changing buffers", ()))
    state.attributes.assign(extras.get("attributes", {}))
    _load_module(state, state.model, weights)
    for name, value in extras.get("loose", {}).items():
        if name in state.parameters.loose:
            state.parameters.loose[name].detach().copy_(value)
    if "frozen" in extras:
        state.parameters.freeze_only(extras["frozen"])
    state.optimizers.arrange(extras.get("groups", {}))

    referenced = state.references.objects if extras else {}
    loader = InPlaceLoader(
        state.model.state_dict(), weights, referenced, state.entries, extras.get("replaced")
    )
    loader.fill(state.internal, internal)
    changes_device = _has_gpu_tensor(weights) != _has_gpu_tensor(state.model.state_dict())
    _load_objects(state, contents, loader, changes_device)
    if not from_peers:
        _warn_of_missing(state, contents, extras)


def restore_objects(state: RegisteredState, head: bytes, parts: Sequence[Any]) -> None:
    """Loads what `state.snapshot_of(names)` gave on a peer."""
    contents, replaced = load_snapshot(head, parts, state.snapshot, state.references)
    weights, referenced = state.model.state_dict(), state.references.objects
    _load_objects(state, contents, InPlaceLoader(weights, {}, referenced, state.entries, replaced))


def _load_objects(
    state: RegisteredState, contents: Any, loader: InPlaceLoader, changes_device: bool = False
) -> None:
    with state.optimizers.loading_exactly(changes_device):
        for name, target in state.objects.items():
            if name not in contents:
                continue
            if is_module(target):
                _load_module(state, target, contents[name])
            elif has_state_dict(target):
                methods_of(target)[1](contents[name])
            else:
                loader.fill(target, contents[name])


def _load_module(state: RegisteredState, module: torch.nn.Module, weights: Any) -> None:
    ours = module.state_dict()
    if ours.keys() == weights.keys() and list(ours) != list(weights):
        reorder(module, list(weights))
        state.parameters.refresh()
    # A tensor subclass's own copy_ may round, so its inner tensors are copied directly.
    packed = {
        name: (plain_parts(each), plain_parts(weights[name]))
        for name, each in ours.items()
        if torch.is_tensor(each) and type(weights.get(name)) is type(each) is not torch.Tensor
        if not (is_distributed(each) or is_plain(each))
    }
    for name, parts in packed.items():
        for old, new in zip(*parts, strict=True):
            old.copy_(new)
        del weights[name]
    module.load_state_dict(weights, strict=False) if packed else module.load_state_dict(weights)


def _keep_edits(state: RegisteredState, weights: Any, contents: Any, internal: Any) -> None:
    """Puts the values that the user has edited in the script into the checkpoint's contents."""
    now = state.initial
    then = pickle.loads(internal["initial"]) if "initial" in internal else now
    internal["initial"] = pickle.dumps(now)
    is_edited = internal["is_edited"] = then["program"] != now["program"]
    if is_edited:
        refuse_other_order(list(weights), list(state.model.state_dict()))
    for kind, saved in (("buffers", weights), ("objects", contents)):
        for name, value in now[kind].items():
            if name in saved and name in then[kind]:
                is_scheduler = isinstance(state.objects.get(name), LRScheduler)
                trust = Trust.ALL if is_scheduler else Trust.TYPED if is_edited else Trust.ROUND
                saved[name] = merge(saved[name], then[kind][name], value, state.label(name), trust)


def _warn_of_missing(state: RegisteredState, contents: Any, extras: Mapping[str, Any]) -> None:
    missing = [
        name
        for name, each in state.optimizers.unregistered.items()
        if name not in contents and getattr(each, "last_epoch", 0) <= 0
    ]
    loose = state.parameters.loose.keys() - extras.get("loose", {}).keys()
    for name in missing + [each for each in sorted(loose) if each.startswith("parameter ")]:
        warnings.warn(f"the checkpoint lacks {name}, which starts afresh", stacklevel=1)


def _overwritten_on_gpu(state: RegisteredState) -> Any:
    """Returns the present contents whose tensors a restore would overwrite or drop anyway."""
    if not any(parameter.is_cuda for parameter in state.model.parameters()):
        return None
    kinds = (dict, torch.nn.Module, torch.optim.Optimizer)
    names = [name for name, each in state.objects.items() if isinstance(each, kinds)]
    return state.model.state_dict(), state.contents(names), state.internal


def _has_gpu_tensor(weights: Mapping[str, Any]) -> bool:
    return any(torch.is_tensor(each) and each.is_cuda for each in weights.values())
