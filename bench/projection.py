"""A model, and no measurement: goodput on large clusters, from what a kill costs on this one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from figures import Figure

# The Llama 3 paper (Meta, 2024): 419 unexpected interruptions in 54 days, on 16,384 GPUs.
GPU_SECONDS_BETWEEN_FAULTS = 16_384 * 54 * 86_400 / 419
REPLICAS_BY_GPUS = {1_000: 8, 100_000: 16}
SHARES_EACH = 8
STEP_SECONDS = 10
START_SECONDS = 120  # What a large replica takes beyond a tiny one: communicators, model, state.
NOTICE_SECONDS = 5  # Hardware fails in silence, unlike a killed process.
CHECKPOINT_SECONDS = 5
SECONDS_BETWEEN_CHECKPOINTS = 3600  # Where replicas heal from each other.


class Cost(NamedTuple):
    stall: float
    """Seconds that a survivor loses, until the victim is back."""
    outage: float
    """Seconds until the victim commits again."""


def medians(costs: Sequence[Cost]) -> tuple[Figure, Figure]:
    return Figure(cost.stall for cost in costs), Figure(cost.outage for cost in costs)


def goodput(system: str, costs: Sequence[Cost], gpus: int) -> float:
    between, replicas = GPU_SECONDS_BETWEEN_FAULTS / gpus, REPLICAS_BY_GPUS[gpus]
    stall, outage = medians(costs)
    away = outage + START_SECONDS
    if system == "torchrun":
        interval = math.sqrt(2 * CHECKPOINT_SECONDS * between)  # Young's optimum.
        lost = away + interval / 2
    else:
        interval, missing = SECONDS_BETWEEN_CHECKPOINTS, 1 / replicas
        if system.startswith("exact"):
            missing = 1 - SHARES_EACH / math.ceil(SHARES_EACH * replicas / (replicas - 1))
        lost = stall + (away + STEP_SECONDS / 2) * missing  # It waits for the end of a step.
        if system.startswith("torchft"):
            lost += STEP_SECONDS  # It drops the step that was under way.
    return 1 - (NOTICE_SECONDS + lost) / between - CHECKPOINT_SECONDS / interval


def print_projection(costs: Mapping[str, Sequence[Cost]]) -> None:
    print("\nA model. docs/performance.md states its assumptions.")
    sizes = " | ".join(f"{gpus:,} GPUs" for gpus in REPLICAS_BY_GPUS)
    print(f"\n| modelled | kills | stall | outage | {sizes} |\n{'|---' * 6}|")
    for system, each in costs.items():
        cells = [figure.shown("s") for figure in medians(each)]
        cells += [f"{goodput(system, each, gpus):.2%}" for gpus in REPLICAS_BY_GPUS]
        print(f"| {system} | {len(each)} | {' | '.join(cells)} |")
