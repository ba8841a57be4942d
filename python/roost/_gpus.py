"""What GPUs a machine has, found without torch and without starting a driver in this process."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from roost import _core

_ANSWER_SECONDS = 120
# Each platform heeds the first that is set. HIP's numbers count within ROCR_VISIBLE_DEVICES.
_VISIBILITY = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}


@dataclass(frozen=True)
class Gpu:
    label: str
    """As the variables that limit the visible GPUs name it."""
    name: str
    bus: str
    memory: int
    trouble: str = ""
    nic: str = ""


@dataclass(frozen=True)
class Inventory:
    platform: str = "none"
    release: str = ""
    library: str = ""
    gpus: list[Gpu] = field(default_factory=list)
    why_none: str = ""
    is_broken: bool = False
    nccl: str = ""
    why_no_nccl: str = ""

    def variables_for(self, slot: int, count: int) -> dict[str, str]:
        """Leave `count` GPUs visible, which are the slot's alone if the machine has enough."""
        if len(self.gpus) <= count:
            return {}
        first = slot % (len(self.gpus) // count) * count
        labels = ",".join(gpu.label for gpu in self.gpus[first : first + count])
        return dict.fromkeys(_VISIBILITY[self.platform], labels)


def take_inventory(thorough: bool = False) -> Inventory:
    """A thorough one tries each GPU, and looks for NCCL and for network cards."""
    _prefer_torchs_libraries()
    try:
        if not _core.has_gpu_library():
            return _look(thorough)
    except ValueError as error:
        return Inventory(why_none=str(error), is_broken=True)
    command = [sys.executable, "-m", "roost._gpus", *["thorough"] * thorough]
    # Without a `with`, which would wait for a process that is stuck in the driver.
    probe = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd="/"
    )
    try:
        output, complaints = probe.communicate(timeout=_ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        probe.kill()
        return Inventory(why_none=f"the driver hangs for {_ANSWER_SECONDS} s", is_broken=True)
    try:
        found = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        last = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"a process that started the driver ended with status {probe.returncode}: {last}"
        return Inventory(why_none=cause, is_broken=True)
    return Inventory(**{**found, "gpus": [Gpu(**gpu) for gpu in found["gpus"]]})


def platform_of_torch() -> str | None:
    """The one that it is built for, if it is installed. Its import would take seconds."""
    spec = importlib.util.find_spec("torch")
    try:
        facts = Path((spec and spec.origin) or "").with_name("version.py").read_text()
    except (OSError, ValueError):
        return None
    built = re.search(r"^(cuda|hip)\b[^=\n]*= *['\"]", facts, re.MULTILINE)
    return "none" if built is None else {"cuda": "cuda", "hip": "rocm"}[built[1]]


def _prefer_torchs_libraries() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        packages = Path(spec.origin).parents[1]
        patterns = ("torch/lib", "nvidia/nccl/lib", "_rocm_sdk_*/lib")
        _core.prefer_library_folders([str(f) for each in patterns for f in packages.glob(each)])


def _look(thorough: bool) -> Inventory:
    survey = _core.survey_gpus()
    if not survey.gpus:
        return Inventory(why_none=survey.why_none, is_broken=survey.is_broken)
    platform = survey.platform.name.lower()
    allowed = next(filter(None, map(os.environ.get, _VISIBILITY[platform])), None)
    labels = allowed.split(",") if allowed else map(str, range(len(survey.gpus)))
    gpus = [
        Gpu(label.strip(), facts.name, facts.bus, facts.memory)
        for label, facts in zip(labels, survey.gpus, strict=False)
    ]
    inventory = Inventory(platform, survey.release, survey.library, gpus)
    if not thorough:
        return inventory
    inventory = replace(inventory, gpus=[_tried(*each) for each in enumerate(gpus)])
    try:
        return replace(inventory, nccl=_core.describe_nccl())
    except _core.RoostError as error:
        return replace(inventory, why_no_nccl=str(error))


def _tried(ordinal: int, gpu: Gpu) -> Gpu:
    try:
        _core.try_gpu(ordinal)
    except _core.RoostError as error:
        return replace(gpu, trouble=str(error))
    try:
        return replace(gpu, nic=_core.Paths.usual("", ordinal).nic or "")
    except (ValueError, _core.RoostError):  # ROOST_NIC is wrong, which has a check of its own.
        return gpu


if __name__ == "__main__":
    _prefer_torchs_libraries()
    print(f"\n{json.dumps(asdict(_look('thorough' in sys.argv)))}", flush=True)
    os._exit(0)  # A library's own ending could hang, or write more.
