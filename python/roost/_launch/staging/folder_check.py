"""Tries on a file system what a run will need of it, before any work depends on that."""

from __future__ import annotations

import contextlib
import errno
import tempfile
from collections.abc import Callable
from pathlib import Path

from roost import _core
from roost._common.errors import InputError
from roost._run.run_folder import RunFolder
from roost._run.store import FolderStore, fsync


def probe(folder: RunFolder) -> None:
    """Refuses a run folder that falls short, and leaves nothing behind."""
    try:
        missing = _missing_features(folder.nearest_existing())
    except OSError as error:
        raise InputError(f"cannot make the run folder {folder.path}: {error.strerror}") from None
    if missing:
        raise InputError(
            f"the file system of {folder.path} lacks {', and '.join(missing)}, which a run needs; "
            "give --out a folder on another, such as a local disk or NFS"
        )


def _missing_features(folder: Path) -> list[str]:
    missing = []
    with tempfile.TemporaryDirectory("", ".probe-", folder, ignore_cleanup_errors=True) as top:
        for number, (feature, works) in enumerate(_FEATURES.items()):
            (place := Path(top, str(number))).mkdir()
            (place / "file").write_bytes(b"a")
            try:
                if not works(place, place / "file"):
                    missing.append(feature)
            except (OSError, _core.RoostError) as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise
                missing.append(feature)
    return missing


def _creates_exclusively(folder: Path, file: Path) -> bool:
    with contextlib.suppress(FileExistsError), file.open("xb"):
        return False
    return True


def _appends(folder: Path, file: Path) -> bool:
    with file.open("ab") as end:
        end.write(b"b")
    return file.read_bytes() == b"ab"


def _flushes(folder: Path, file: Path) -> bool:
    fsync(file, folder)
    return True


def _renames_folders(folder: Path, file: Path) -> bool:
    return (folder.rename(f"{folder}-renamed") / file.name).exists() and not folder.exists()


def _swaps(folder: Path, file: Path) -> bool:
    store = FolderStore(folder)
    return store.compare_and_swap("", 0, b"a") and not store.compare_and_swap("", 0, b"b")


_FEATURES: dict[str, Callable[[Path, Path], bool]] = {
    "exclusive creation of files": _creates_exclusively,
    "appending to files": _appends,
    "fsync": _flushes,
    "renaming of folders": _renames_folders,
    "hard links or an exclusive rename": _swaps,
}
