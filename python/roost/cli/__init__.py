"""The `roost` command."""

from roost.cli._main import main

__all__ = ["main"]
