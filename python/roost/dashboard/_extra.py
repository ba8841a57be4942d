"""The libraries that only the [dashboard] extra brings."""

from __future__ import annotations

import importlib.util

from roost._launch.options import InputError


def require_extra(*modules: str) -> None:
    for module in ("orjson", *modules):
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"{module} is missing; pip install {module}, or get all of the [dashboard] extra "
                "with pip install '.[dashboard]' in Roost's checkout"
            )
