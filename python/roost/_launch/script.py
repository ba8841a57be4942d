"""`roost run`: a user's script as a job's program."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import runpy
import sys
import types
from dataclasses import asdict, dataclass
from pathlib import Path

from roost._common.options import InputError
from roost._common.output import say
from roost._launch.detach.remote_control import clear_if_dead
from roost._launch.launch import run_job
from roost._launch.plan import Program
from roost._launch.site import own_site
from roost._launch.staging.import_hook import ImportHook
from roost._launch.torchrun import torch_modules
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost._run.snapshot import Snapshot


@dataclass(frozen=True)
class Script:
    script: str
    module: bool
    arguments: tuple[str, ...]

    def program(self, settings: JobSettings, quiet: bool = False) -> Program:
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
        code = Snapshot.take(None if self.module else Path(self.script))
        main = functools.partial(self._run_as_main, code)
        return Program(main, (*torch_modules(settings), __name__), quiet, code=code)

    def _run_as_main(self, code: Snapshot) -> None:
        site = own_site()
        ImportHook(code, site.folder.added_code, site.code_copy).install()
        sys.argv = [self.script, *self.arguments]
        home, script = (f"{site.code_copy or ''}{path}" for path in (code.home, code.main))
        sys.path.insert(0, home)
        if self.module:
            runpy.run_module(self.script, run_name="__main__", alter_sys=True)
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


def run_script(settings: JobSettings, script: Script) -> None:
    program, folder = script.program(settings), RunFolder(settings.folder_name())
    clear_if_dead(folder)
    earlier = folder.earlier_run({**asdict(script), **settings.deciding()})
    if earlier is not None and earlier.finished:
        say(
            "This run has finished already, and an edit to its script changes nothing. To train "
            f"on, see docs/checkpoints.md.\nRun folder: {folder.path}"
        )
        return
    summary, _ = run_job(settings, program, folder, earlier, recorded=asdict(script))
    say(f"{summary}\nRun folder: {folder.path}")
