"""Has `torch.manual_seed` seed the procs of the active mesh, since they draw the numbers."""

from __future__ import annotations

import functools
import sys

import torch

from roost.tensor._places import active
from roost.tensor._remote import Remote


def follow_manual_seed() -> None:
    """It is no operator. But under whatever name a program has it, it looks this function up."""
    seed_gpus = torch.cuda.manual_seed_all

    @functools.wraps(seed_gpus)
    def seed_all(seed: int) -> None:
        seed_gpus(seed)
        # Not for torch.seed, which asks for numbers that differ.
        if active.mesh is not None and "manual_seed" in sys._getframe(1).f_code.co_name:
            Remote("torch.manual_seed", "inspect").broadcast(seed)

    torch.cuda.manual_seed_all = torch.cuda.random.manual_seed_all = seed_all
