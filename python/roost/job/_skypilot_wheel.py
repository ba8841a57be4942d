"""Packs the installed Roost into a wheel, for nodes that cannot get it from an index."""

from __future__ import annotations

import base64
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path

import roost
from roost import _core

_TRAINING_PACKAGES = ("torch", "numpy", "transformers", "tokenizers", "safetensors")


def wheel_name() -> str:
    installed = importlib.metadata.distribution("roost")
    tag = (installed.read_text("WHEEL") or "").partition("Tag:")[2].split()[0]
    return f"roost-{installed.version}-{tag}.whl"


def training_requirements() -> list[str]:
    """The versions that are installed here, without a label like +cpu."""
    found = []
    for name in _TRAINING_PACKAGES:
        for installed in importlib.metadata.distributions(name=name):
            found.append(f"{name}=={installed.version.partition('+')[0]}")
            break
    return found


def write_wheel(folder: Path) -> None:
    installed = importlib.metadata.distribution("roost")
    about = f"roost-{installed.version}.dist-info"
    entries = {name: (path.read_bytes(), path.stat().st_mode) for name, path in _files().items()}
    for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
        if (text := installed.read_text(name)) is not None:
            entries[f"{about}/{name}"] = text.encode(), 0o100644
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, (data, _) in entries.items()]
    entries[f"{about}/RECORD"] = "\n".join([*record, f"{about}/RECORD,,\n"]).encode(), 0o100644
    with zipfile.ZipFile(folder / wheel_name(), "w") as wheel:
        for name, (data, mode) in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _files() -> dict[str, Path]:
    # An editable installation keeps the compiled files apart from the rest.
    return {
        f"roost/{path.relative_to(root)}": path
        for root in (Path(roost.__file__).parent, Path(_core.__file__).parent)
        for path in sorted(root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
