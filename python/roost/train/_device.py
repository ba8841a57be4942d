"""Where and in which type a trainer computes."""

from __future__ import annotations

import os

import torch

from roost import GpuError, local_device
from roost._common.nccl import shares_gpus
from roost._device import why_no_gpu

_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(wish: str, deterministic: bool) -> tuple[torch.device, str]:
    """Also gives its description."""
    if wish == "cpu":
        return torch.device("cpu"), "the CPU"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if (why := why_no_gpu()) is not None:
        if wish == "cuda":
            raise GpuError(f"--device cuda needs a GPU: {why}")
        return torch.device("cpu"), f"the CPU, since {why}"
    procs, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if procs > gpus and not shares_gpus():
        raise GpuError(
            f"a replica has {procs} procs on this host, which shows it {gpus} GPUs, and each needs "
            "its own; lower --procs-per-replica, or give --procs-per-host or --device cpu"
        )
    if deterministic:
        torch.use_deterministic_algorithms(True)
        # It would write to all new memory first, which only hides bugs.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    device = local_device()
    return device, f"{device}, {torch.cuda.get_device_name(device)}"


def half_type(wish: str, device: torch.device) -> torch.dtype | None:
    if wish != "auto":
        return _TYPES[wish]
    is_quick = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_quick else None
