"""A training loop that goes on through faults and ends with the same bits.

A script makes one `Replica`, and loops over its steps and over the shares of each step.
"""

from roost._run.algorithms import DiLoCo, LocalSGD
from roost._run.membership import Checkpoints
from roost.ft._data.keys import ShareKey, StreamKey
from roost.ft._errors import DivergedError, EvictedError, MismatchError, StateLostError
from roost.ft._lighthouse import Lighthouse
from roost.ft._replica import Replica
from roost.ft._step import Share, Step

__all__ = [
    "Checkpoints",
    "DiLoCo",
    "DivergedError",
    "EvictedError",
    "Lighthouse",
    "LocalSGD",
    "MismatchError",
    "Replica",
    "Share",
    "ShareKey",
    "StateLostError",
    "Step",
    "StreamKey",
]
