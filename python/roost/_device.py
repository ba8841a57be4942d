"""Which device a proc is to use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from roost import _core

if TYPE_CHECKING:
    import torch


_has_had_gpus = False


def expect_gpus() -> None:
    """The launcher has seen some here, so their absence is a fault."""
    global _has_had_gpus
    _has_had_gpus = True


def local_device() -> torch.device:
    """This proc's GPU, which becomes torch's current one, or the CPU where there is none to use.

    Among the visible GPUs it is number LOCAL_RANK, or else the proc's number on its host. Procs
    share GPUs if there are too few. GPUs that cannot be used are a GpuError.
    """
    import torch

    if why_no_gpu() is not None:
        return torch.device("cpu")
    device = torch.device("cuda", _local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def why_no_gpu() -> str | None:
    """Raises if there are GPUs that cannot be used."""
    import torch

    from roost._common.gpus import are_gpus_hidden, look_in_this_process

    built_for = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "none"
    found = look_in_this_process()
    if (why := found.why_unusable(built_for)) is not None:
        raise _core.GpuError(f"{why}; to do without GPUs, set GPU_PLATFORM=none")
    if built_for == "none":
        return f"torch {torch.__version__} is built for the CPU alone"
    if not found.gpus:
        if _has_had_gpus and not are_gpus_hidden():
            raise _core.GpuError(f"this host's GPUs are gone: {found.why_none}")
        return found.why_none
    torch.cuda.init()  # type: ignore[no-untyped-call]  # Says so if the driver is too old for it.
    return None


def _local_rank() -> int:
    if (given := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return int(given)
    from roost.actor._runtime import rank_on_host

    return rank_on_host()
