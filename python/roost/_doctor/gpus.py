"""What the doctor says of a machine's GPUs, and of the faster paths that they allow."""

from __future__ import annotations

import os
from collections.abc import Iterator

from roost._common.gpus import Inventory
from roost._doctor.findings import Finding, failure, ok, warning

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
        yield ok("gpus", f"none, so training uses the CPU: {found.why_none}")
        return
    summary = f"{len(found.gpus)}, with {found.release} at {found.library}"
    if (why := found.why_unusable(torch)) is None:
        yield ok("gpus", summary)
    else:
        yield failure("gpus", f"{summary}, but {why}", "or set GPU_PLATFORM=none, to use the CPU")
    for ordinal, gpu in enumerate(found.gpus):
        text = f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB, at {gpu.bus}"
        if gpu.trouble:
            remedy = "mend it, or leave it out of CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES"
            yield failure(f"gpu {ordinal}", f"{text}: {gpu.trouble}", remedy)
        else:
            yield ok(f"gpu {ordinal}", text + (f"; its NIC is {gpu.nic}" if gpu.nic else ""))
    yield _check_nccl(found)


def _check_nccl(found: Inventory) -> Finding:
    name = "RCCL" if found.platform == "rocm" else "NCCL"
    staged = "gradients pass through the host's memory"
    if os.environ.get("ROOST_NCCL") == "0":
        return ok("collectives", f"{staged}: ROOST_NCCL is 0")
    if found.why_no_nccl:
        remedy = (
            f"torch's wheels bring {name}, and else put 2.14 or later on LD_LIBRARY_PATH. If it "
            f"does not start, {INTERFACE_REMEDY}"
        )
        return warning("collectives", f"{staged}: {found.why_no_nccl}", remedy)
    return ok("collectives", f"{name} {found.nccl}")
