"""The files of one checkpoint. docs/reference/run-folder.md has the format."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from roost import _core
from roost._run.run_folder import file_sha256
from roost._run.store import fsync

FORMAT = 1
_MANIFEST = "manifest.json"
_HEAD = "head"
_MAX_MANIFEST_BYTES = 64 << 20

# Each rank writes by itself on purpose: a collective in the background could hang at a fault.
warnings.filterwarnings("ignore", "torch.distributed is disabled", module="torch.distributed")


class Damaged(Exception):
    """Its message names the file, and what is wrong with it."""


def write_rank(
    draft: Path, rank: int, facts: Mapping[str, Any], head: bytes, tensors: Mapping[str, Any]
) -> None:
    partial = draft / f"partial-{rank}"
    partial.mkdir(parents=True)
    stored = {name: tensor for name, tensor in tensors.items() if tensor.numel() > 0}
    stored[_HEAD] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
    # To copy ahead it would open this thread's current GPU, which is not the proc's.
    writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
    try:
        dcp.save(stored, storage_writer=writer, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause: BaseException = next(iter(error.failures.values()))[0]
        first = cause
        while not isinstance(cause, OSError | MemoryError) and cause.__context__ is not None:
            cause = cause.__context__
        raise cause if isinstance(cause, OSError | MemoryError) else first from None
    files = {path.name: file_sha256(path) for path in sorted(partial.iterdir())}
    manifest = {"format": FORMAT, **facts, "tensors": list(tensors), "files": files}
    (partial / _MANIFEST).write_text(
        json.dumps({**manifest, "sha256": _checksum(manifest)}, indent=1)
    )
    fsync(partial / _MANIFEST, partial)
    partial.rename(draft / f"rank-{rank}")


def is_whole(draft: Path, ranks: int) -> bool:
    return all((draft / f"rank-{rank}").is_dir() for rank in range(ranks))


def checked_manifest(checkpoint: Path, rank: int) -> dict[str, Any]:
    path = checkpoint / f"rank-{rank}" / _MANIFEST
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest.pop("sha256") != _checksum(manifest):
            raise ValueError
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{path} has been changed or cut short") from None
    if manifest["format"] > FORMAT:
        raise _core.RoostError(f"{checkpoint} is from a newer version of Roost; upgrade to read it")
    return manifest


def check_files(checkpoint: Path, rank: int, manifest: Mapping[str, Any]) -> None:
    for name, digest in manifest["files"].items():
        path = checkpoint / f"rank-{rank}" / name
        if not path.is_file():
            raise Damaged(f"{path} is missing")
        if file_sha256(path) != digest:
            raise Damaged(f"{path} does not match its checksum")


def read_rank(checkpoint: Path, rank: int, names: Sequence[str]) -> tuple[bytes, list[Any]]:
    reader = dcp.FileSystemReader(checkpoint / f"rank-{rank}")  # type: ignore[attr-defined]
    described: Mapping[str, Any] = reader.read_metadata().state_dict_metadata
    stored = {name: torch.empty(m.size, dtype=m.properties.dtype) for name, m in described.items()}
    head = bytearray(stored[_HEAD].numel())
    stored[_HEAD] = torch.frombuffer(head, dtype=torch.uint8)
    dcp.load(stored, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
    return bytes(head), [stored.get(name, torch.empty(0)) for name in names]


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
