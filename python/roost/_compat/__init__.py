"""Runs programs that import Monarch on Roost, unchanged."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from roost.actor._left_out import left_out

# Programs import from Monarch's private modules too, since it exports some names nowhere else.
_STAND_INS = {
    "monarch._src.actor": "roost.actor",
    "monarch._src.spmd": "roost.spmd",
    "monarch._rust_bindings.monarch_hyperactor.config": "roost.config",
    "monarch._rust_bindings.monarch_hyperactor": "roost.actor",
    "monarch._src": "roost",
    "monarch._rust_bindings": "roost",
    "monarch.tools.network": "roost.spmd",
}
_LEFT_OUT = {
    "monarch.tools.": "TorchX and the tools around it",
    "monarch.distributed_telemetry": "SQL telemetry",
    "monarch.remotemount": "mounts",
    "monarch.gather_mount": "mounts",
}


def execute(command: Sequence[str]) -> NoReturn:
    """Replaces this process. The search path is inherited, so the command's children get it too."""
    folders = [str(Path(__file__).with_name("path")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    os.execvpe(command[0], list(command), environment)


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives Roost's own modules, not copies, so that assigning to an attribute of one works."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("monarch."):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        public = "roost" + name.removeprefix("monarch")
        stand_in = next((new for old, new in _STAND_INS.items() if _is_within(name, old)), None)
        if stand_in is not None:
            # A module of its own, or importing from it would add names to Roost's.
            vars(module)["__getattr__"] = importlib.import_module(stand_in).__getattribute__
        elif feature := next((v for k, v in _LEFT_OUT.items() if name.startswith(k)), None):
            left_out(feature)
        elif name != "monarch.tools":
            sys.modules[name] = _import_public(public, name)


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def _import_public(public: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(public)
    except ModuleNotFoundError as error:
        if error.name is None or not _is_within(public, error.name):
            raise
        message = f"Roost has no counterpart of {name}; see docs/monarch.md"
        raise ModuleNotFoundError(message, name=name) from None


def install() -> None:
    sys.meta_path.insert(0, _Alias())
