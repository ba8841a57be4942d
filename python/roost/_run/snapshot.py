"""A user's Python code as it was when a job began. `import_hook` runs trainers from it."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import importlib.metadata
import json
import os
import sys
import sysconfig
import time
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

# Bounds on one search. What lies beyond them is kept when it is first imported.
_MAX_BYTES = 24 << 20
_MAX_FILE_BYTES = 4 << 20
_MAX_COST = 100_000  # In entries of folders.
_COST_OF_OPENING = 20
_ENTRIES_OF_A_DATA_FOLDER = 2000

_NOT_SEARCHED = {"__pycache__", "node_modules"}
_SIGNS_OF_OTHER_TREES = {"pyvenv.cfg", "conda-meta", "events.jsonl"}
_LIBRARIES = (
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib", "scripts")),
    f"{Path(__file__).parents[1]}/",
)
_MANIFEST = ".copied.json"  # Tells the copies from what a script has saved among them.


@dataclass(frozen=True)
class Snapshot:
    main: Path
    """The script, or the folder in which its module is looked for."""
    home: Path
    """What Python puts first on the path."""
    sources: Mapping[str, bytes]
    """Compressed, by their absolute paths."""
    taken: float

    @classmethod
    def take(cls, script: Path | None) -> Snapshot:
        home, taken = Path.cwd() if script is None else script.resolve().parent, time.time()
        signs = (".git", "pyproject.toml", "setup.py")
        projects = [p for p in home.parents if any(os.path.lexists(p / sign) for sign in signs)]
        roots: list[str | Path]
        roots = [home, Path.cwd(), *sys.path, *_editable_projects(), *projects[:1]]
        sources = sources_under(map(normal, roots))
        if script is None:
            return cls(home, home, sources, taken)
        sources[normal(script)] = zlib.compress(script.read_bytes())
        return cls(Path(normal(script)), home, sources, taken)

    def copy_to(self, folder: Path) -> None:
        """Under their whole paths, so that those relative to `__file__` lead to the same files."""
        (folder / self.home.relative_to("/")).mkdir(parents=True, exist_ok=True)
        digests = {name: digest_of(zlib.decompress(each)) for name, each in self.sources.items()}
        (folder / _MANIFEST).write_text(json.dumps(digests))
        for name, packed in self.sources.items():
            (copy := folder / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            copy.touch(0o600)
            copy.write_bytes(zlib.decompress(packed))


def remove_copies(parent: Path) -> None:
    """Of the folders in it. It leaves all that `copy_to` did not write, or that has changed."""
    for manifest in parent.glob(f"*/{_MANIFEST}"):
        with contextlib.suppress(OSError, ValueError):
            for name, digest in json.loads(manifest.read_text()).items():
                with contextlib.suppress(OSError):
                    if (
                        digest_of((copy := manifest.parent / name.lstrip("/")).read_bytes())
                        == digest
                    ):
                        copy.unlink()
            manifest.unlink()
    for place, _, names in os.walk(parent, topdown=False):
        with contextlib.suppress(OSError):
            for name in names if Path(place).name == "__pycache__" else ():
                Path(place, name).unlink()
            Path(place).rmdir()


def digest_of(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def normal(path: str | Path) -> str:
    """Links stay where they can, since one may be pointed at other code while a job runs."""
    return os.path.realpath(path) if ".." in str(path) else str(Path(path).absolute())


def is_library(path: str) -> bool:
    path += "/"
    return path.startswith(_LIBRARIES) or "/site-packages/" in path or "/dist-packages/" in path


def sources_under(roots: Iterable[str], known: Container[str] = ()) -> dict[str, bytes]:
    """The nearest first. Folders without code, which may hold any amount of data, count as far."""
    sources: dict[str, bytes] = {}
    queue = sorted((0, root) for root in set(roots))
    seen: set[str] = set()
    cost = size = 0
    while queue and (queue[0][0] == 0 or (cost < _MAX_COST and size < _MAX_BYTES)):
        distance, folder = heapq.heappop(queue)
        if folder in seen or is_library(folder):
            continue
        seen.add(folder)
        files, folders, count = _list(folder, is_root=distance == 0)
        cost += min(count, _ENTRIES_OF_A_DATA_FOLDER) + _COST_OF_OPENING * (1 + len(files))
        for file in (each for each in files if each.path not in known and size < _MAX_BYTES):
            with contextlib.suppress(OSError):
                if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                    size += len(source := Path(file).read_bytes())
                    sources[file.path] = zlib.compress(source, 1)
        for each in folders:
            # A link that is no package may lead in a circle, or to a slow mount.
            if not each.is_symlink() or (
                distance < 8 and os.path.lexists(Path(each, "__init__.py"))
            ):
                heapq.heappush(queue, (distance + (1 if files else len(folders)), each.path))
    return sources


def _list(folder: str, is_root: bool) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]], int]:
    """Its Python files, the folders that may have more, and how many entries were looked at."""
    files: list[os.DirEntry[str]] = []
    folders, count = [], 0
    with contextlib.suppress(OSError):
        if not is_root and os.path.ismount(folder):
            return [], [], 0
        with os.scandir(folder) as entries:
            for count, entry in enumerate(entries, 1):
                is_data = count > _ENTRIES_OF_A_DATA_FOLDER and not files
                if not is_root and (is_data or entry.name in _SIGNS_OF_OTHER_TREES):
                    return [], [], count
                if entry.name.endswith(".py"):
                    files.append(entry)
                elif "." not in entry.name[:1] and entry.name not in _NOT_SEARCHED:
                    # To ask what a link is would follow it, and data is often all links.
                    is_link = entry.is_symlink() and entry.name.isidentifier()
                    if is_link or entry.is_dir(follow_symlinks=False):
                        folders.append(entry)
    return files, folders[:_ENTRIES_OF_A_DATA_FOLDER], count


def _editable_projects() -> Iterator[str]:
    for package in importlib.metadata.distributions():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            origin = json.loads(package.read_text("direct_url.json") or "")
            # These two are imported once, by the template.
            if origin["dir_info"]["editable"] and package.name not in ("roost", "torch"):
                yield unquote(urlparse(origin["url"]).path)
