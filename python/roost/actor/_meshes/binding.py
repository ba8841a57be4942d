"""Binds procs to CPUs and NUMA nodes, by the keys that numactl has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from roost import _core

Binding = dict[str, list[int]]

_KEYS = ("cpunodebind", "cpus", "membind", "physcpubind")


def parse_binding(binding: Mapping[str, object]) -> Binding:
    if unknown := sorted(binding.keys() - set(_KEYS)):
        raise ValueError(f"proc_bind has no key {unknown[0]!r}; it takes {', '.join(_KEYS)}")
    return {key: _numbers_in(str(value)) for key, value in binding.items()}


def _numbers_in(ranges: str) -> list[int]:
    numbers: list[int] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"proc_bind takes lists such as '0-3,8', not {ranges!r}")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def apply_binding(binding: Binding) -> None:
    """Binds the process to its CPUs, and the calling thread and its future ones to its memory."""
    cpus = [*binding.get("cpus", ()), *binding.get("physcpubind", ())]
    if not cpus:
        for node in binding.get("cpunodebind", ()):
            cpus += _numbers_in(Path(f"/sys/devices/system/node/node{node}/cpulist").read_text())
    if cpus:
        _core.bind_to_cpus(cpus)
    if "membind" in binding:
        _core.bind_to_memory(binding["membind"])
