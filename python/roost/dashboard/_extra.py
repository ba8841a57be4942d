"""Checks for the libraries that only the [dashboard] extra brings."""

from __future__ import annotations

from roost._common.errors import require


def require_extra(*modules: str) -> None:
    require("orjson", *modules, extra="dashboard")
