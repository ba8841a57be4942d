"""Packs the installed Roost into a wheel, for nodes that cannot get it from an index."""

from __future__ import annotations

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import roost
from roost import _core
from roost.job._errors import JobError

_TRAINING_PACKAGES = ("torch", "numpy", "transformers", "tokenizers", "safetensors")
_NO_CACHES = shutil.ignore_patterns("__pycache__")


def wheel_name() -> str:
    installed = importlib.metadata.distribution("roost")
    tag = (installed.read_text("WHEEL") or "").partition("Tag:")[2].split()[0]
    return f"roost-{installed.version}-{tag}.whl"


def training_requirements() -> list[str]:
    """Returns the versions that are installed here, without a label like +cpu."""
    found = []
    for name in _TRAINING_PACKAGES:
        for installed in importlib.metadata.distributions(name=name):
            found.append(f"{name}=={installed.version.partition('+')[0]}")
            break
    return found


def write_wheel(folder: Path) -> None:
    installed = importlib.metadata.distribution("roost")
    with tempfile.TemporaryDirectory(dir=folder) as unpacked:
        # An editable installation keeps the compiled files apart from the rest.
        for source in {Path(roost.__file__).parent, Path(_core.__file__).parent}:
            shutil.copytree(source, Path(unpacked, "roost"), ignore=_NO_CACHES, dirs_exist_ok=True)
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            if (text := installed.read_text(name)) is not None:
                path = Path(unpacked, f"roost-{installed.version}.dist-info", name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "wheel", "pack", unpacked, "--dest-dir", unpacked]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise JobError(f"cannot pack Roost for the nodes: {done.stderr.strip()}")
        next(Path(unpacked).glob("*.whl")).rename(folder / wheel_name())
