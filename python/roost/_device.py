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
    share GPUs if there are too few. A driver that fails is a GpuError, not a reason for the CPU.
    """
    import torch

    if why_no_gpu() is not None:
        return torch.device("cpu")
    device = torch.device("cuda", _local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def why_no_gpu() -> str | None:
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built for the CPU alone"
    survey = _core.survey_gpus()
    if survey.is_broken:
        raise _core.GpuError(f"{survey.why_none}; to do without GPUs, set GPU_PLATFORM=none")
    if not survey.gpus:
        if _has_had_gpus and not _are_gpus_hidden():
            raise _core.GpuError(f"this host's GPUs are gone: {survey.why_none}")
        return survey.why_none
    if (survey.platform is _core.Platform.ROCM) != bool(torch.version.hip):
        return f"torch {torch.__version__} is not built for {survey.release}"
    torch.cuda.init()  # type: ignore[no-untyped-call]  # Says so if the driver is too old for it.
    return None


def _are_gpus_hidden() -> bool:
    lists = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
    return os.environ.get("GPU_PLATFORM", "").lower() == "none" or bool({"", "-1"} & {*lists})


def _local_rank() -> int:
    if (given := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return int(given)
    from roost.actor._runtime import rank_on_host

    return rank_on_host()
