"""`roost run`: a user's script as a job's program."""

from __future__ import annotations

import functools
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from roost._launch.controller import run_job
from roost._launch.display import say
from roost._launch.options import InputError
from roost._launch.plan import Program
from roost._launch.run_folder import RunFolder
from roost._launch.settings import JobSettings


def run_script(settings: JobSettings, script: str, arguments: Sequence[str]) -> None:
    if not Path(script).is_file():
        raise InputError(f"the script {script} is not a file; write `roost run [flags] script.py`")
    folder = RunFolder(settings.out)
    main = functools.partial(_run_as_main, script, list(arguments))
    # An optimizer's first step imports torch._dynamo, which takes longer than torch itself.
    program = Program(main, preload=("roost.ft", "torch._dynamo"), quiet=False)
    summary, _ = run_job(
        settings, program, folder, recorded={"script": script, "arguments": list(arguments)}
    )
    say(f"{summary}\nRun folder: {folder.path}")


def _run_as_main(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")
