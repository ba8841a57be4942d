"""Works out which job a Replica belongs to, and how that job trains."""

from __future__ import annotations

import os
import warnings

import torch

from roost._run.algorithms import DiLoCo, LocalSGD
from roost._run.membership import Directions, Membership, alone, at_lighthouse, granted
from roost.ft._ranks.ranks import Ranks

MAX_REPLICA = 2**32 - 1


def find_membership(ranks: Ranks, shares: int) -> Membership:
    """The job is the launcher's, or the one at ROOST_LIGHTHOUSE, or else this replica's alone."""
    if (membership := granted()) is not None:
        if membership.replicas > shares:
            raise ValueError(
                f"{membership.replicas} replicas need at least as many shares, not {shares}; "
                "raise shares, or lower --replicas"
            )
        return membership
    if not (address := os.environ.get("ROOST_LIGHTHOUSE")):
        return alone(ranks.rank, ranks.size, ranks.broadcast)
    number = os.environ.get("ROOST_REPLICA", "").strip()
    if not (number.isdecimal() and int(number) <= MAX_REPLICA):
        raise ValueError(
            "with ROOST_LIGHTHOUSE, set ROOST_REPLICA to this replica's number: 0, 1 and so on, "
            "and the same again after a restart"
        )
    return at_lighthouse(address, int(number), ranks.broadcast)


def resolve_method(
    batch: str | None, sync: str | DiLoCo | None, flags: Directions
) -> tuple[str, DiLoCo | None]:
    """Combines the script's arguments with the launcher's flags, which must agree with them."""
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
