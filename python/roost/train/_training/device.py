"""Chooses a trainer's device and type of arithmetic, and tells the device's speed and memory."""

from __future__ import annotations

import os
import resource

import torch

from roost import GpuError, local_device
from roost._common.nccl import shares_gpus
from roost._device import why_no_gpu

AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# These are the makers' figures for dense bf16. The first key that is in a GPU's name counts.
_PEAK_TFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "MI250X": 191.5,  # Each of its two dies is a GPU.
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2300,
    "MI355X": 2500,
}


def choose_device(flag: str, deterministic: bool) -> tuple[torch.device, str]:
    """Returns the device for this value of --device, and a description of it for the log."""
    if flag == "cpu":
        return torch.device("cpu"), "the CPU"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if (why := why_no_gpu()) is not None:
        if flag == "cuda":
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
        # That mode would fill all new memory first, which takes time and only hides bugs.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    device = local_device()
    return device, f"{device}, {torch.cuda.get_device_name(device)}"


def autocast_type(flag: str, device: torch.device) -> torch.dtype | None:
    """Returns the type for this value of --dtype, or None for fp32."""
    if flag != "auto":
        return AUTOCAST_TYPES[flag]
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else None


def peak_flops(
    device: torch.device, autocast: torch.dtype | None, tflops: float | None
) -> float | None:
    """Returns the device's FLOP/s if they are known. `tflops` is the user's own figure."""
    if tflops is None and device.type == "cuda" and autocast is not None:
        name = torch.cuda.get_device_name(device)
        tflops = next((peak for model, peak in _PEAK_TFLOPS.items() if model in name), None)
    return tflops and tflops * 1e12


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
