"""The commands that start host agents and the templates of procs."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from roost import _core

_SEARCH_PATH = "ROOST_SYS_PATH"
# The search path comes first, so that the proc finds Roost, and all else, where its spawner did.
_TEMPLATE_PROGRAM = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ['{_SEARCH_PATH}']) or sys.path; "
    "from roost.actor._serving.template import main; main()"
)


@dataclasses.dataclass(frozen=True)
class BootstrapCommand:
    """The command of a proc's template. Start from `default_bootstrap_cmd()`."""

    program: str
    """The program to run. If it is empty, that is the Python that the host's worker runs."""
    arg0: str | None
    """Has no effect."""
    args: Sequence[str]
    """The program's arguments."""
    env: Mapping[str, str]
    """Variables to set for it."""
    inherit_env: bool = True
    """Whether it also gets the spawner's variables, if it runs on the spawner's host."""

    def with_env(self, env: Mapping[str, str]) -> BootstrapCommand:
        """Gives a copy that also sets these variables."""
        return dataclasses.replace(self, env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    """Gives the command that `spawn_procs` uses by default."""
    return BootstrapCommand(sys.executable, None, ["-c", _TEMPLATE_PROGRAM], {})


def _own_search_path() -> dict[str, str]:
    return {_SEARCH_PATH: json.dumps([os.fspath(entry) for entry in sys.path])}


def _template_spec(
    command: Sequence[str], environment: Mapping[str, str], is_here: bool
) -> _core.TemplateSpec:
    for name, value in environment.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"variables and their values are texts, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set to {value!r}")
    variables = [os.fsencode(f"{name}={value}") for name, value in sorted(environment.items())]
    words = [os.fsencode(word) for word in command]
    return _core.TemplateSpec(words, variables, bytes(Path.cwd()) if is_here else b"", not is_here)


def template_spec(
    command: BootstrapCommand, preload: Sequence[str], on_this_host: bool
) -> _core.TemplateSpec:
    """Says how to start a template.

    On this host a proc gets this process's environment, folder and path, and elsewhere its
    worker's.
    """
    environment = dict(os.environ) if on_this_host and command.inherit_env else {}
    if command.program not in ("", sys.executable) and Path(command.program).name.startswith("py"):
        environment[_SEARCH_PATH] = "[]"  # Another Python has its own packages.
    elif on_this_host:
        environment.update(_own_search_path())
    program = command.program or (sys.executable if on_this_host else "")
    return _template_spec(
        [program, *command.args, *preload], {**environment, **command.env}, on_this_host
    )


def start_agent(token: _core.Token, worker: _core.Worker | None = None) -> _core.LocalAgent:
    program = Path(_core.__file__).with_name("roost-host")
    spec = _template_spec([str(program)], {**os.environ, **_own_search_path()}, is_here=True)
    return _core.start_agent(spec, token, worker)
