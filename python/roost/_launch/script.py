"""`roost run`: a user's script as a job's program."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import importlib.util
import runpy
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from roost._launch.display import say
from roost._launch.launch import run_job
from roost._launch.options import InputError
from roost._launch.plan import Program
from roost._launch.remote_control import clear_if_dead
from roost._launch.run_folder import RunFolder
from roost._launch.settings import JobSettings
from roost._launch.site import on_this_host
from roost._launch.torchrun import torch_modules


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
        source = None if self.module else Path(self.script).absolute()
        main = functools.partial(self._run_as_main, source)
        return Program(main, torch_modules(settings), quiet, inputs=(source,) if source else ())

    def _run_as_main(self, source: Path | None) -> None:
        sys.argv = [self.script, *self.arguments]
        if source is None:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(self.script, run_name="__main__", alter_sys=True)
        else:
            here = on_this_host(source)
            sys.path.insert(0, str(here.resolve().parent))
            is_as_given = here == Path(self.script).absolute()
            runpy.run_path(self.script if is_as_given else str(here), run_name="__main__")


def run_script(settings: JobSettings, script: Script) -> None:
    program, folder = script.program(settings), RunFolder(settings.folder_name())
    clear_if_dead(folder)
    earlier = folder.earlier_run({**asdict(script), **settings.deciding()})
    if earlier is not None and earlier.finished:
        say(f"This run has finished already.\nRun folder: {folder.path}")
        return
    source = b"" if script.module else Path(script.script).read_bytes()
    recorded = {**asdict(script), "script_sha256": hashlib.sha256(source).hexdigest()}
    # Not refused, since to mend a bug and go on is what checkpoints are for.
    if earlier is not None and earlier.started.get("script_sha256") != recorded["script_sha256"]:
        say(f"warning: {script.script} has been edited since this run began, which may alter it")
    summary, _ = run_job(settings, program, folder, earlier, recorded=recorded)
    say(f"{summary}\nRun folder: {folder.path}")
