"""What the doctor says of a machine's GPUs, and of the faster paths that they allow."""

from __future__ import annotations

import os
from collections.abc import Iterator

from roost._common.gpus import Inventory
from roost._doctor.findings import Finding, failure, fine, warning

INTERFACE_REMEDY = (
    "name the interface between the hosts with --interface or NCCL_SOCKET_IFNAME, and see what "
    "NCCL_DEBUG=INFO prints"
)


def check_gpus(found: Inventory, torch: str | None) -> Iterator[Finding]:
    if found.is_broken:
        remedy = "mend the driver (see nvidia-smi or amd-smi, and dmesg), or set GPU_PLATFORM=none"
        yield failure("gpus", found.why_none, remedy)
        return
    if not found.gpus:
        yield fine("gpus", f"none, so training uses the CPU: {found.why_none}")
        return
    summary = f"{len(found.gpus)}, with {found.release} at {found.library}"
    if torch in (None, found.platform):
        yield fine("gpus", summary)
    else:
        remedy = (
            f"install a build of torch for {found.release.split()[0]}, or set GPU_PLATFORM=none"
        )
        yield failure("gpus", f"{summary}, but this torch cannot use them", remedy)
    for ordinal, gpu in enumerate(found.gpus):
        text = f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB, at {gpu.bus}"
        if gpu.trouble:
            remedy = "mend it, or leave it out of CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES"
            yield failure(f"gpu {ordinal}", f"{text}: {gpu.trouble}", remedy)
        else:
            yield fine(f"gpu {ordinal}", text + (f"; its NIC is {gpu.nic}" if gpu.nic else ""))
    yield _check_nccl(found)


def _check_nccl(found: Inventory) -> Finding:
    name = "RCCL" if found.platform == "rocm" else "NCCL"
    staged = "gradients pass through the host's memory"
    if os.environ.get("ROOST_NCCL") == "0":
        return fine("collectives", f"{staged}: ROOST_NCCL is 0")
    if found.why_no_nccl:
        remedy = (
            f"torch's wheels bring {name}, and else put 2.14 or later on LD_LIBRARY_PATH. If it "
            f"does not start, {INTERFACE_REMEDY}"
        )
        return warning("collectives", f"{staged}: {found.why_no_nccl}", remedy)
    return fine("collectives", f"{name} {found.nccl}")
