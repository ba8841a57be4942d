"""The parts of Monarch that Roost does not have."""

from __future__ import annotations

from typing import NoReturn


def left_out(feature: str) -> NoReturn:
    raise NotImplementedError(f"Roost does not have {feature}; see docs/monarch.md")


def debug_controller() -> NoReturn:
    left_out("debug_controller")
