"""Tells copies of large files apart without reading all of them."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from roost._run.remote_store import files_in

_SAMPLES = 256
_SAMPLE_BYTES = 64 << 10


def fingerprint(path: Path) -> dict[str, str] | None:
    """Of a file or a flat folder. None if it cannot be read."""
    try:
        return {name: sampled_digest(file) for name, file in files_in(path, deep=False).items()}
    except OSError:
        return None


def sampled_digest(path: Path) -> str:
    """Of its size, and of 16 MiB at even steps from end to end. A smaller file counts whole."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        if size <= _SAMPLES * _SAMPLE_BYTES:
            digest.update(file.read())
            return digest.hexdigest()
        for index in range(_SAMPLES):
            offset = index * (size - _SAMPLE_BYTES) // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
