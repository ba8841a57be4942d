"""`roost run`: a user's script as a job's program."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from roost._common.errors import InputError
from roost._launch.plan import Program
from roost._launch.site import own_host
from roost._launch.staging.import_hook import ImportHook
from roost._run.snapshot import Snapshot


@dataclass(frozen=True)
class Script:
    """Its fields are those of the `run_started` event."""

    script: str
    module: bool
    arguments: tuple[str, ...]

    def check_exists(self) -> None:
        if self.module:
            # Only its top, since to look inside a package is to import it.
            top = self.script.partition(".")[0]
            is_here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
            if not (top.isidentifier() and (is_here or importlib.util.find_spec(top))):
                raise InputError(f"there is no module {self.script}")
        elif not Path(self.script).is_file():
            raise InputError(
                f"the script {self.script} is not a file; write `roost run [flags] script.py`"
            )

    def program(self, quiet: bool = False) -> Program:
        self.check_exists()
        code = Snapshot.take(None if self.module else Path(self.script))
        return Program(f"{__name__}:run_as_main", (self, code), quiet=quiet, code=code)


def run_as_main(given: Script, code: Snapshot) -> None:
    """In a trainer."""
    host = own_host()
    ImportHook(code, host.folder.added_code, host.code_copy).install()
    sys.argv = [given.script, *given.arguments]
    home, script = (f"{host.code_copy or ''}{path}" for path in (code.home, code.main))
    sys.path.insert(0, home)
    if given.module:
        runpy.run_module(given.script, run_name="__main__", alter_sys=True)
    elif code.main.suffix in (".pyc", ".pyz", ".zip"):
        runpy.run_path(script, run_name="__main__")
    else:
        _run_source(script)


def _run_source(path: str) -> None:
    """As Python does. Under runpy, `__file__` and `sys.argv[0]` could not differ."""
    main, launcher = types.ModuleType("__main__"), sys.modules["__main__"]
    main.__file__ = path
    with io.open_code(path) as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    sys.modules["__main__"] = main
    try:
        exec(code, vars(main))
    finally:
        sys.modules["__main__"] = launcher
