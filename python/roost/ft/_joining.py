"""Works out which job a Replica belongs to, and on what terms."""

from __future__ import annotations

import dataclasses
import os
import warnings
from typing import Any

import torch

from roost._run.algorithms import DiLoCo, LocalSGD
from roost._run.membership import Directions, Membership, alone, at_lighthouse, granted
from roost.ft._hyperparameters import outline
from roost.ft._ranks import Ranks
from roost.ft._seeds import derive_seed
from roost.ft._state import RegisteredState
from roost.ft._tensors import is_distributed

_MAX_REPLICA = 2**32 - 1
_TORCH, _DEVICE, _INSTRUCTIONS = "the version of torch", "the device", "the CPU's instruction set"
_SUMS = "the order of torch's sums within a replica (see NCCL_ALGO, and the links between GPUs)"
_SETTING = "the setting "  # Checkpoints of format 1 may lack these.
_FUSED = (
    "fused in group ",
    _SETTING + "fused in group ",
)  # `roost train` chooses it by the device.

Terms = list[tuple[str, str]]


def find_membership(ranks: Ranks) -> Membership:
    if (membership := granted()) is not None:
        return membership
    if not (address := os.environ.get("ROOST_LIGHTHOUSE")):
        return alone(ranks.rank, ranks.size, ranks.broadcast)
    number = os.environ.get("ROOST_REPLICA", "").strip()
    if not (number.isdecimal() and int(number) <= _MAX_REPLICA):
        raise ValueError(
            "with ROOST_LIGHTHOUSE, set ROOST_REPLICA to this replica's number: 0, 1 and so on, "
            "and the same again after a restart"
        )
    return at_lighthouse(address, int(number), ranks.broadcast)


def resolve_method(
    batch: str | None, sync: str | DiLoCo | None, flags: Directions
) -> tuple[str, DiLoCo | None]:
    """From the script's arguments and the launcher's flags, which must agree."""
    if sync in ("localsgd", "diloco"):
        default = LocalSGD() if sync == "localsgd" else DiLoCo()
        sync = flags.sync if type(flags.sync) is type(default) else default
    if not (sync in (None, "step") or isinstance(sync, DiLoCo)):
        raise ValueError(
            f"sync must be 'step', 'localsgd', 'diloco' or their settings, not {sync!r}"
        )
    if batch not in (None, "exact", "elastic"):
        raise ValueError(f"batch must be 'exact' or 'elastic', not {batch!r}")
    for name, ours, theirs in (("batch", batch, flags.batch), ("sync", sync, flags.sync)):
        if None not in (ours, theirs) and ours != theirs:
            raise ValueError(f"the script has {name}={ours!r}, and --{name} says {theirs!r}")
    batch, sync = batch or flags.batch, sync or flags.sync
    if not isinstance(sync, DiLoCo):
        return batch or "exact", None
    if batch == "exact":
        raise ValueError("batch='exact' needs sync='step'")
    if flags.rerun is not None:
        raise ValueError("only a run that syncs at every step can be verified")
    return "elastic", sync


def warn_unless_deterministic(device: torch.device) -> None:
    is_strict = torch.get_deterministic_debug_mode() == 2 and not torch.backends.cudnn.benchmark
    if device.type != "cpu" and not is_strict:
        warnings.warn(
            "on a GPU the bits are the same after a fault only with deterministic kernels; call "
            "torch.use_deterministic_algorithms(True), without warn_only or cudnn.benchmark, or "
            "give batch='elastic'",
            stacklevel=3,
        )


def describe_terms(
    state: RegisteredState,
    ranks: Ranks,
    device: torch.device,
    sync: DiLoCo | None,
    arguments: dict[str, Any],
) -> Terms:
    """What must match on all replicas, and at a resume, for the bits to. Checkpoints hold it."""
    terms = {
        **arguments,
        "sync": "step" if sync is None else "localsgd" if type(sync) is LocalSGD else "diloco",
    }
    if sync is not None:
        numbers = {field.name: getattr(sync, field.name) for field in dataclasses.fields(sync)}
        numbers["fragments"] = sync._fragment_count
        terms |= {f"the sync's {name}": float(value) for name, value in numbers.items()}
    terms |= {
        "the number of procs in a replica": ranks.size,
        "the size of the data group": len(ranks.data_peers),
        "the number of math threads": torch.get_num_threads(),
        _TORCH: torch.__version__,
        **_describe_device(device),
        "the set of names in state": sorted(state.given),
    }
    if arguments["batch"] == "exact" and (probe := ranks.probe_sums()) is not None:
        terms[_SUMS] = f"{probe:016x}"
    terms |= {f"parameter {name}": _describe(p) for name, p in state.model.named_parameters()}
    groups = state.optimizers.groups()
    for name, optimizer in state.optimizers.by_name.items():
        if is_given := name in state.given:
            terms[f"the class of {name}"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            members = sorted(groups[name][index])
            digest = f"{len(members)} with the digest {derive_seed(*members):016x}"
            terms[f"{_SETTING}params in group {index} of {name}"] = digest
            for key, setting in sorted(group.items()):
                term = f"{key} in group {index} of {name}"
                if is_given and isinstance(setting, bool | int | float | tuple):
                    terms[term] = setting
                elif setting is not None and key not in ("params", "param_names"):
                    terms[_SETTING + term] = outline(setting)
    return [(name, str(value)) for name, value in terms.items()]


def by_name(terms: Terms) -> Terms:
    """The order of a model's parameters may be that of a set. It decides DiLoCo's fragments."""
    if ("sync", "step") not in terms:
        return terms
    return sorted(terms, key=lambda term: term[0] if term[0].startswith("parameter ") else "")


def known_to(stored: Terms, terms: Terms) -> Terms:
    """Without those that a checkpoint need not have. Its optimizer stays unfused, if it was."""
    names = dict(stored)
    return [
        (name, value)
        for name, value in terms
        if name in names or not name.startswith((_SUMS, _SETTING, *_FUSED))
    ]


def without_platform(terms: Terms, others: Terms) -> Terms:
    """Also without the optimizer's settings that the other version of torch does not have."""
    theirs = dict(others)
    same_torch = theirs.get(_TORCH) == dict(terms).get(_TORCH)
    return [
        (name, value)
        for name, value in terms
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
