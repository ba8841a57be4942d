"""Runs programs that import Monarch or TorchFT on Roost, unchanged."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from roost._common.unsupported import unsupported

# Programs import from Monarch's private modules too, since it exports some names nowhere else.
# Each of these is a package, and any module in it has the names of one of Roost's.
_PRIVATE = {
    "monarch._src.actor": "roost.actor",
    "monarch._src.job": "roost.job",
    "monarch._src.rdma": "roost.rdma",
    "monarch._src.spmd": "roost.spmd",
    "monarch._rust_bindings.monarch_hyperactor": "roost.actor",
    "monarch.common": "roost.tensor",
}
_SINGLE = {
    "monarch._src.job.kubernetes": "roost.job.kubernetes",
    "monarch.actor.concurrent": "roost.actor",
    "monarch.actor_mesh": "roost.actor",
    "monarch.fetch": "roost.tensor",
    "monarch.proc_mesh": "roost.actor",
    "monarch.tools.network": "roost.spmd",
}
_EMPTY_PACKAGES = ("monarch._src", "monarch._rust_bindings", "monarch.tools", *_PRIVATE)
_UNSUPPORTED = {
    "monarch.tools.": "TorchX and the tools around it",
    "monarch.job.spmd": "TorchX and the tools around it",
    "monarch.distributed_telemetry": "SQL telemetry",
    "monarch.remotemount": "mounts",
    "monarch.gather_mount": "mounts",
}


def execute(command: Sequence[str]) -> NoReturn:
    """Replaces this process. Search paths are inherited, so the command's children get them too."""
    here = Path(__file__).parent
    modules = [str(here / "path"), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, modules)),
        "PATH": os.pathsep.join([str(here / "bin"), *os.get_exec_path()]),
        "ROOST_COMPAT_PYTHON": sys.executable,
    }
    os.execvpe(command[0], list(command), environment)


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives Roost's own modules, not copies, so that assigning to an attribute of one works."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(("monarch.", "torchft.")):
            return None
        if name in _EMPTY_PACKAGES or _replacement_for(name) or _feature_of(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=name in _EMPTY_PACKAGES)
        public = importlib.util.find_spec(_public_name(name))
        return None if public is None else importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith("torchft."):
            sys.modules[name] = importlib.import_module(_public_name(name))
            return
        from roost._compat._monarch import PRIVATE, PUBLIC  # TorchFT's programs need none of it.

        if (replacement := _replacement_for(name)) is not None:
            names = vars(importlib.import_module(replacement))
            vars(module).update({key: names[key] for key in names if not key.startswith("_")})
            vars(module).update({**PUBLIC.get(replacement, {}), **PRIVATE.get(replacement, {})})
        elif (feature := _feature_of(name)) is not None:
            unsupported(feature)
        elif name not in _EMPTY_PACKAGES:
            sys.modules[name] = public = importlib.import_module(_public_name(name))
            vars(public).update(PUBLIC.get(public.__name__, {}))


def _public_name(name: str) -> str:
    return "roost." + name.removeprefix("monarch.")


def _replacement_for(name: str) -> str | None:
    return _SINGLE.get(name) or _PRIVATE.get(name) or _PRIVATE.get(name.rpartition(".")[0])


def _feature_of(name: str) -> str | None:
    return next(
        (feature for start, feature in _UNSUPPORTED.items() if name.startswith(start)), None
    )


def install() -> None:
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias())
