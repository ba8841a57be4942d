"""Tells a GPU's errors from the program's own.

The drivers and torch give these only as text, so this is the one place that reads an error's text.
It runs where the error is caught, and all else goes by the Cause that it assigns.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from roost._core import Cause, GpuError
from roost._run.events import Fault

_FROM_TORCH = re.compile(
    r"\b(CUDA|HIP|Cuda)( driver)? (error|failure|out of memory|unknown error|initialization failed)"
    r"|No (CUDA|HIP) GPUs are available|\b(CU|HIP)(BLAS|DNN)_STATUS_"
)


class GpuTrouble(NamedTuple):
    summary: str | None
    """None for what a wrong kernel or index causes, such as an illegal address."""
    may_be_the_programs: bool


_TROUBLES = {
    r"out of memory|OutOfMemory|ALLOC_FAILED": GpuTrouble("the GPU has run out of memory", True),
    r"\bECC|uncorrectable|over nvlink": GpuTrouble(
        "the GPU has an uncorrectable error (ECC or NVLink)", False
    ),
    r"stuck in a collective|timed out and was terminated|GPU that hangs|not freed its GPU": (
        GpuTrouble("the GPU hangs", False)
    ),
    r"unknown error|busy or unavailable|-capable device|GPUs are (available|gone)|no GPU to": (
        GpuTrouble("the GPU is lost", False)
    ),
}
_FROM_A_KERNEL = re.compile(r"illegal|misaligned|assert|launch failure", re.IGNORECASE)


def gpu_trouble(error: BaseException) -> GpuTrouble | None:
    """None if no GPU has a part in it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    found = None
    for each in reversed(chain):
        if isinstance(each, RuntimeError) and (
            isinstance(each, GpuError) or _FROM_TORCH.search(str(each))
        ):
            for pattern, trouble in _TROUBLES.items():
                if re.search(pattern, str(each)):
                    return trouble
            if isinstance(each, GpuError) and not _FROM_A_KERNEL.search(str(each)):
                return GpuTrouble("the GPU cannot be used", False)
            found = GpuTrouble(None, True)
    return found


def blame_gpu(fault: Fault, error: BaseException, gpu: str) -> Fault:
    """The fault as it is, unless the error comes from that GPU."""
    if (trouble := gpu_trouble(error)) is None:
        return fault
    if trouble.summary is not None:
        fault = replace(fault, kind=Cause.GPU, cause=f"{fault.cause}\n{trouble.summary}")
    return replace(fault, origin=fault.origin if trouble.may_be_the_programs else None, gpu=gpu)
