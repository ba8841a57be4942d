"""What GPUs a machine has, found without torch and without starting a driver in this process."""

from __future__ import annotations

import errno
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
_NCCL_SECONDS = 30
_DEVICE_FILES = {"cuda": ("nvidiactl", "nvidia[0-9]*"), "rocm": ("kfd", "dri/renderD*")}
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

    def gpus_of(self, slot: int, count: int) -> list[Gpu]:
        """Up to `count`, which are the slot's alone if the machine has enough."""
        first = slot % max(len(self.gpus) // count, 1) * count
        return self.gpus[first : first + count]

    def variables_for(self, slot: int, count: int) -> dict[str, str]:
        """Leave only the slot's GPUs visible."""
        if len(self.gpus) <= count:
            return {}
        labels = ",".join(gpu.label for gpu in self.gpus_of(slot, count))
        return dict.fromkeys(_VISIBILITY[self.platform], labels)

    def why_unusable(self, torch: str | None) -> str | None:
        """Of GPUs that are there, for a torch of that platform. The CPU is no stand-in for them."""
        if self.is_broken and torch != "none":
            return self.why_none
        if self.gpus and torch not in (None, self.platform):
            vendor = self.release.split()[0]
            return f"this torch cannot use the GPUs of {self.release}; install a build for {vendor}"
        return None


def take_inventory(thorough: bool = False) -> Inventory:
    """A thorough one tries each GPU, and looks for NCCL and for network cards."""
    _prefer_torchs_libraries()
    try:
        if not _core.has_gpu_library():
            return look_in_this_process(thorough)
    except ValueError as error:
        return Inventory(why_none=str(error), is_broken=True)
    command = [sys.executable, "-m", "roost._common.gpus", *["thorough"] * thorough]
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


def are_gpus_hidden() -> bool:
    lists = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
    return os.environ.get("GPU_PLATFORM", "").lower() == "none" or bool({"", "-1"} & {*lists})


def _why_out_of_reach() -> str | None:
    """A driver says "no GPU" also where it may not open them, or is not installed."""
    platform = platform_of_torch()
    if platform not in _DEVICE_FILES or are_gpus_hidden():
        return None
    control, cards = (sorted(Path("/dev").glob(pattern)) for pattern in _DEVICE_FILES[platform])
    if not (control and cards):
        return None
    refusals = [[_refusal_of(file) for file in files] for files in (control, cards)]
    for files, errors in zip((control, cards), refusals, strict=True):
        if all(error == errno.EACCES for error in errors):
            group = files[0].stat().st_gid
            return (
                f"this user may not open {files[0]}; add it to the group {group}, as with `docker "
                f"run --group-add {group}`, or with supplementalGroups in Kubernetes"
            )
    # Any other refusal is that of a scheduler, which has given this job no GPU.
    if all(0 in errors for errors in refusals) and not _core.has_gpu_library():
        return f"there is {control[0]}, but no library of its driver; install that"
    return None


def _refusal_of(device_file: Path) -> int | None:
    try:
        os.close(os.open(device_file, os.O_RDWR))
    except OSError as error:
        return error.errno
    return 0


def look_in_this_process(thorough: bool = False) -> Inventory:
    """It starts the driver, after which a fork of this process can use no GPU."""
    survey = _core.survey_gpus()
    if not survey.gpus:
        if not survey.is_broken and (why := _why_out_of_reach()) is not None:
            return Inventory(why_none=why, is_broken=True)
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
        nccl = _core.describe_nccl()
        if os.environ.get("ROOST_NCCL") == "0":
            return inventory
        _core.try_nccl(0, _core.make_nccl_id(0), 0, 1, _NCCL_SECONDS)
        return replace(inventory, nccl=nccl)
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
    print(f"\n{json.dumps(asdict(look_in_this_process('thorough' in sys.argv)))}", flush=True)
    os._exit(0)  # A library's own ending could hang, or write more.
