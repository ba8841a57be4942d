"""A training loop that goes on through faults and ends with the same bits. See docs/ft.md."""

from roost.ft._errors import DivergedError, EvictedError, MismatchError, StateLostError
from roost.ft._replica import Replica
from roost.ft._step import Share, ShareKey, Step

__all__ = [
    "DivergedError",
    "EvictedError",
    "MismatchError",
    "Replica",
    "Share",
    "ShareKey",
    "StateLostError",
    "Step",
]
