"""Has a trainer load the user's modules from the job's snapshot, under their own paths."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import linecache
import marshal
import multiprocessing.spawn
import os
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Mapping
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from roost import _core
from roost._common.stderr import warn
from roost._launch.staging.generators import is_named_in, says_it_is_generated, watch_programs
from roost._run.snapshot import Snapshot, is_library, normal, sources_under

Additions = dict[str, bytes | None]
"""Like a snapshot's sources. None marks a file that the job writes, or a searched folder."""

_DOUBT = "?"  # After a name: the script's program may have changed the file, or the user.


def load_additions(folder: Path, count: int = 0) -> tuple[int, Additions]:
    """The code that trainers have met outside the snapshot, from that entry on, and their count."""
    found: Additions = {}
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(EOFError, ValueError):  # A power cut has emptied it.
                _merge(found, marshal.loads((folder / str(count) / "entry").read_bytes()))
            count += 1
    return count, found


def _merge(known: Additions, new: Mapping[str, bytes | None]) -> None:
    """Whoever is first decides a source."""
    known |= {name: packed for name, packed in new.items() if packed is None or name not in known}


class ImportHook:
    """Code outside the snapshot is kept as the first trainer met it, in the folder `additions`.

    `copy` is where this host has the snapshot's files, if it lacks the originals.
    """

    def __init__(self, snapshot: Snapshot, additions: Path, copy: Path | None) -> None:
        self._snapshot, self._additions, self._copy = snapshot, additions, copy
        self._sources: Additions = {}
        self._folders: set[str] = set()
        self._entries = {*sys.path, f"{copy or ''}{snapshot.home}"}  # Those that need no search.
        self._began = time.time()
        self._imported: set[str] = set()
        self._entries_read = 0
        self._learn(snapshot.sources)
        self._catch_up()

    def install(self) -> None:
        """The loader itself is changed, since editable installs and importlib bypass finders."""
        loader: Any = machinery.SourceFileLoader
        get_code, open_code = loader.get_code, io.open_code
        prepare = multiprocessing.spawn.get_preparation_data

        def get_kept_code(self_: Any, name: str) -> Any:
            self.search_new_entries()
            source = self.changed_source(path := self_.get_filename(name))
            if source is None and self._is_generated(path):
                # Cached bytecode passes for any source of the same size from the same second.
                source = self_.get_data(path)
            return get_code(self_, name) if source is None else self_.source_to_code(source, path)

        def open_kept_code(path: str) -> Any:  # For runpy.
            source = self.changed_source(path)
            return open_code(path) if source is None else io.BytesIO(source)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:  # Every id() comes by here.
            if event == "os.rename":
                self._notice_write(str(arguments[1]))
            elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._notice_write(str(arguments[0]))

        loader.get_code, io.open_code = get_kept_code, open_kept_code
        # A worker that is spawned unpickles this before it imports the script.
        multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "roost": self}
        sys.path_hooks.insert(0, self._finder_for)
        for entry in [each for each in sys.path_importer_cache if not is_library(str(each))]:
            del sys.path_importer_cache[entry]
        sys.addaudithook(audit)
        watch_programs(self._kept_files, self._notice_change)

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self._snapshot, self._additions, self._copy)

    def changed_source(self, path: str) -> bytes | None:
        """What the job runs in place of the file. None if the file itself will do."""
        if is_library(path) or self._is_generated(path):
            return None
        name, present = self._name_of(path), None
        with contextlib.suppress(OSError):
            present = Path(path).read_bytes()
        if name not in self._sources and present is not None and name.endswith(".py"):
            self._add({name: zlib.compress(present)})
        if (source := self._source(name)) not in (None, present):
            self._catch_up()  # Another rank may have written it.
        if (source := self._source(name)) is None:
            return None
        with contextlib.suppress(SyntaxError, ValueError):  # The compiler will say so.
            lines = io.StringIO(importlib.util.decode_source(source)).readlines()
            linecache.cache[path] = len(source), None, lines, path  # Without a time, it stays.
        self._imported.add(name)
        if source != present and present is not None:
            # A generator may also be a native library, or run in the background.
            is_fresh = says_it_is_generated(present) and Path(path).stat().st_ctime > self._began
            if is_fresh or name + _DOUBT in self._sources:
                raise _core.RoostError(
                    f"{path} has changed since the job began, by an edit or by a program that the "
                    "script runs. After an edit, run the same command again. Generate a module "
                    "before the job, or wait for a command that writes `# Generated` as its header"
                )
            warn(f"{path} is not as it was when the job began, which runs it as it was")
        return None if source == present else source

    def has_file(self, path: str) -> bool:
        return self._sources.get(self._name_of(path)) is not None

    def has_folder(self, path: str) -> bool:
        return self._name_of(path) in self._folders

    def is_added_since(self, path: str, module: str) -> bool:
        """Whether the file came after the job began, and would alter what an import of it did."""
        name = self._name_of(path)
        if name in self._sources or str(Path(name).parent) not in self._folders:
            return False
        with contextlib.suppress(OSError):
            if not self._snapshot.taken < Path(path).stat().st_mtime < self._began:
                return False
        self._catch_up()
        imports = re.compile(rb"(?m)^\s*(from|import) .*\b%b\b" % re.escape(module.encode()))
        sources = map(zlib.decompress, self._snapshot.sources.values())
        if is_new := name not in self._sources and any(map(imports.search, sources)):
            warn(f"{path} was not there when the job began, which runs without it")
        return is_new

    def search_new_entries(self) -> None:
        for entry in {each for each in sys.path if isinstance(each, str)} - self._entries:
            self._entries.add(entry)
            if not is_library(folder := self._name_of(entry)) and folder not in self._sources:
                self._add({**sources_under([folder], self._sources), folder: None})

    def _is_generated(self, path: str) -> bool:
        return not is_library(path) and self._sources.get(self._name_of(path), b"") is None

    def _finder_for(self, entry: str) -> _Finder:
        if is_library(entry) or not (self.has_folder(entry) or os.path.isdir(entry)):  # noqa: PTH112
            raise ImportError
        return _Finder(entry, self)

    def _notice_write(self, path: str) -> None:
        """A module that the job generates is its output, and is read as it is."""
        if path.endswith(".py"):
            self._catch_up()
            name = self._name_of(path)
            if self._sources.get(name) is not None or str(Path(name).parent) in self._folders:
                self._add({name: None})
            self._sources[name] = None

    def _kept_files(self) -> list[str]:
        copied = self._snapshot.sources if self._copy else ()
        names = [name for name, packed in self._sources.copy().items() if packed is not None]
        return [f"{self._copy}{name}" if name in copied else name for name in names]

    def _notice_change(self, path: str, command: str) -> None:
        """While a program ran. The user may have edited the file in that time."""
        with contextlib.suppress(OSError):
            name, present = self._name_of(path), Path(path).read_bytes()
            if self._source(name) in (None, present):
                return
            is_named, is_unused = is_named_in(command, path), name not in self._imported
            if (is_named and is_unused) or says_it_is_generated(present):
                self._add({name: None})
            elif is_named or is_unused:
                self._add({name + _DOUBT: None})

    def _name_of(self, path: str) -> str:
        name = normal(path)
        if self._copy is not None and name.startswith(f"{self._copy}/"):
            return name.removeprefix(str(self._copy))
        if name in self._sources or name in self._folders:
            return name
        real = os.path.realpath(name)
        return real if real in self._sources or real in self._folders else name

    def _source(self, name: str) -> bytes | None:
        return None if (packed := self._sources.get(name)) is None else zlib.decompress(packed)

    def _add(self, new: Mapping[str, bytes | None]) -> None:
        """As the next entry, since a rename fails if that exists. A full folder stops no job."""
        self._catch_up()
        with contextlib.suppress(OSError):
            self._additions.mkdir(0o700, exist_ok=True)
            while new := {
                name: packed
                for name, packed in new.items()
                if name not in self._sources or (packed is None and self._sources[name] is not None)
            }:
                number = self._entries_read
                with tempfile.TemporaryDirectory(dir=self._additions) as draft:
                    Path(draft, "entry").write_bytes(marshal.dumps(new))
                    with contextlib.suppress(OSError):
                        Path(draft).rename(self._additions / str(number))
                self._catch_up()
                if self._entries_read == number:
                    break
        self._learn(new)

    def _catch_up(self) -> None:
        count, new = load_additions(self._additions, self._entries_read)
        self._learn(new)
        self._entries_read = count

    def _learn(self, sources: Mapping[str, bytes | None]) -> None:
        _merge(self._sources, sources)
        for name, packed in sources.items():
            while packed is not None and (name := name.rpartition("/")[0]) not in self._folders:
                self._folders.add(name)


class _Finder(machinery.FileFinder):
    """Also finds the modules whose files have gone, or that this host never had."""

    def __init__(self, path: str, hook: ImportHook) -> None:
        super().__init__(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._hook = hook

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        hook, found, tail = self._hook, super().find_spec(name, target), name.rpartition(".")[2]
        hook.search_new_entries()
        if found is not None and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found
        base = str(Path(self.path, tail))
        for file in (f"{base}/__init__.py", f"{base}.py"):
            if hook.has_file(file):
                return importlib.util.spec_from_file_location(name, file)
        if found is not None and not (found.origin and hook.is_added_since(found.origin, tail)):
            return found
        if not hook.has_folder(base):
            return None
        namespace = machinery.ModuleSpec(name, None)
        namespace.submodule_search_locations = [base]
        return namespace


def _install(snapshot: Snapshot, additions: Path, copy: Path | None) -> None:
    ImportHook(snapshot, additions, copy).install()
