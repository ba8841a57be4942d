"""The settings that decide the bits, and so must match on all replicas and at a resume.

Checkpoints hold them, and errors quote them, so their names never change.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from roost._run.algorithms import DiLoCo, LocalSGD
from roost.ft._ranks.ranks import Ranks
from roost.ft._seeds import derive_seed
from roost.ft._state.edits import summarize
from roost.ft._state.registered import RegisteredState
from roost.ft._tensors import is_distributed

_TORCH, _DEVICE, _INSTRUCTIONS = "the version of torch", "the device", "the CPU's instruction set"
_SUMS = "the order of torch's sums within a replica (see NCCL_ALGO, and the links between GPUs)"
_SETTING = "the setting "  # Checkpoints of format 1 may lack these.
# `roost train` chooses this one by the device.
_FUSED = ("fused in group ", _SETTING + "fused in group ")

RequiredSettings = list[tuple[str, str]]


def required_settings(
    state: RegisteredState,
    ranks: Ranks,
    device: torch.device,
    sync: DiLoCo | None,
    arguments: dict[str, Any],
) -> RequiredSettings:
    settings = {
        **arguments,
        "sync": "step" if sync is None else "localsgd" if type(sync) is LocalSGD else "diloco",
    }
    if sync is not None:
        numbers = {field.name: getattr(sync, field.name) for field in dataclasses.fields(sync)}
        numbers["fragments"] = sync._fragment_count
        settings |= {f"the sync's {name}": float(value) for name, value in numbers.items()}
    settings |= {
        "the number of procs in a replica": ranks.size,
        "the size of the data group": len(ranks.data_peers),
        "the number of math threads": torch.get_num_threads(),
        _TORCH: torch.__version__,
        **_describe_device(device),
        "the set of names in state": sorted(state.given),
    }
    if arguments["batch"] == "exact" and (probe := ranks.probe_sums()) is not None:
        settings[_SUMS] = f"{probe:016x}"
    settings |= {f"parameter {name}": _describe(p) for name, p in state.model.named_parameters()}
    groups = state.optimizers.groups()
    for name, optimizer in state.optimizers.by_name.items():
        if is_given := name in state.given:
            settings[f"the class of {name}"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            members = sorted(groups[name][index])
            digest = f"{len(members)} with the digest {derive_seed(*members):016x}"
            settings[f"{_SETTING}params in group {index} of {name}"] = digest
            for key, setting in sorted(group.items()):
                label = f"{key} in group {index} of {name}"
                if is_given and isinstance(setting, bool | int | float | tuple):
                    settings[label] = setting
                elif setting is not None and key not in ("params", "param_names"):
                    settings[_SETTING + label] = summarize(setting)
    return [(name, str(value)) for name, value in settings.items()]


def by_name(settings: RequiredSettings) -> RequiredSettings:
    """Sorts the parameters, whose order may be that of a set, and so differ between processes.

    Under DiLoCo their order decides the fragments, and must match too.
    """
    if ("sync", "step") not in settings:
        return settings
    return sorted(settings, key=lambda label: label[0] if label[0].startswith("parameter ") else "")


def known_to(stored: RequiredSettings, settings: RequiredSettings) -> RequiredSettings:
    """Leaves out those that an older checkpoint need not have, where it does not."""
    names = dict(stored)
    return [
        (name, value)
        for name, value in settings
        if name in names or not name.startswith((_SUMS, _SETTING, *_FUSED))
    ]


def without_platform(settings: RequiredSettings, others: RequiredSettings) -> RequiredSettings:
    """Leaves out what `any_platform` excuses, with options that only one version of torch has."""
    theirs = dict(others)
    same_torch = theirs.get(_TORCH) == dict(settings).get(_TORCH)
    return [
        (name, value)
        for name, value in settings
        if not name.startswith((_TORCH, _DEVICE, _INSTRUCTIONS, _SUMS, *_FUSED))
        and (same_torch or name in theirs or " in group " not in name)
    ]


def _describe_device(device: torch.device) -> dict[str, object]:
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return {_DEVICE: "the CPU", _INSTRUCTIONS: capability}
    return {_DEVICE: torch.cuda.get_device_name(device)}


def _describe(parameter: Any) -> str:
    strides = "" if parameter.is_contiguous() else f" with strides {list(parameter.stride())}"
    placed = f" placed {list(map(str, parameter.placements))}" if is_distributed(parameter) else ""
    frozen = "" if parameter.requires_grad else " frozen"
    return f"{list(parameter.shape)} {parameter.dtype}{strides}{placed}{frozen}"
