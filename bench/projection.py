"""A model, and no measurement: goodput on large clusters, from what a kill costs on this one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from figures import Figure

# The Llama 3 paper (Meta, 2024): 419 unexpected interruptions in 54 days, on 16,384 GPUs.
GPU_SECONDS_BETWEEN_FAULTS = 16_384 * 54 * 86_400 / 419
REPLICAS_BY_GPUS = {1_000: 8, 100_000: 16}
SHARES_EACH = 8
STEP_SECONDS = 10
START_SECONDS = 120  # What a large replica takes beyond a tiny one: communicators, model, state.
CHECKPOINT_SECONDS = 5


class Costs(NamedTuple):
    stall: Figure
    """Seconds for which the survivors stand still."""
    outage: Figure
    """Seconds until the victim commits again."""


def goodput(system: str, costs: Costs, gpus: int) -> float:
    between, replicas = GPU_SECONDS_BETWEEN_FAULTS / gpus, REPLICAS_BY_GPUS[gpus]
    away = costs.outage + START_SECONDS + STEP_SECONDS / 2
    if system == "torchrun":
        interval = math.sqrt(2 * CHECKPOINT_SECONDS * between)  # Young's optimum.
        return 1 - (away + interval / 2) / between - CHECKPOINT_SECONDS / interval
    missing = 1 / replicas
    if system == "exact":
        missing = 1 - SHARES_EACH / math.ceil(SHARES_EACH * replicas / (replicas - 1))
    # TorchFT drops the step that was under way.
    stall = costs.stall + (STEP_SECONDS if system.startswith("torchft") else 0)
    return 1 - (stall + away * missing) / between


def print_projection(costs: Mapping[str, Costs]) -> None:
    sizes = " | ".join(f"{gpus:,} GPUs" for gpus in REPLICAS_BY_GPUS)
    print(f"\n| modelled | {sizes} |\n|---|---|---|")
    for system, each in costs.items():
        cells = " | ".join(f"{goodput(system, each, gpus):.3%}" for gpus in REPLICAS_BY_GPUS)
        print(f"| {system} | {cells} |")
