"""The error for a feature of Monarch's that Roost does not have."""

from typing import NoReturn


def unsupported(feature: str) -> NoReturn:
    raise NotImplementedError(f"Roost does not have {feature}; see docs/actors/monarch.md")
