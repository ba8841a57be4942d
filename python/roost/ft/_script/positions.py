"""Notices a batch that comes from a generator or an iterator which goes on from share to share.

Each replica has its own, which begins at the same place. So all would train on the same batches.
"""

from __future__ import annotations

import enum
import io
import operator
import pickle
import random
import sys
from typing import Any, NamedTuple

import torch

from roost.ft._script.variables import Found, integers_of, methods_in_script

_LEAST_RANDOM_SEED = 1 << 48
_BUILTIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Kind(enum.Flag):
    FORWARD = enum.auto()
    """An iterator, or a generator whose new seeds show. Any other change of it is a move."""
    SEEKABLE = enum.auto()
    """A loader of the script's own, which may have been set to the share's place."""
    OTHER = enum.auto()
    """A change may also be a new seed, or a count for the log."""
    ANY = FORWARD | SEEKABLE | OTHER


class _Position(NamedTuple):
    kind: Kind
    place: object
    seed: int | None = None


class Positions:
    def __init__(self, found: Found) -> None:
        triples = ((label, each, _position(each)) for label, each in found)
        self._found = [(label, each, position) for label, each, position in triples if position]

    def first_moved(self, kinds: Kind) -> str | None:
        for label, each, then in self._found:
            now = _position(each) if then.kind in kinds else None
            if now and now.seed == then.seed and now.place != then.place:
                return label
        return None


def _position(value: Any) -> _Position | None:
    """It is also None for a generator with a random seed, whose draws no other replica repeats."""
    cls, numpy = type(value), sys.modules.get("numpy.random")
    if cls is torch.Generator and (seed := value.initial_seed()) < _LEAST_RANDOM_SEED:
        return _Position(Kind.FORWARD, value.get_state().tolist(), seed)
    if numpy and cls is numpy.Generator:
        seed = getattr(value.bit_generator._seed_seq, "entropy", 0)
        is_random = type(seed) is int and seed >= _LEAST_RANDOM_SEED
        return (
            None if is_random else _Position(Kind.FORWARD, pickle.dumps(value.bit_generator.state))
        )
    if cls is random.Random or (numpy and cls is numpy.RandomState):
        return _Position(Kind.OTHER, pickle.dumps(value))
    if cls in _BUILTIN_ITERATORS:
        return _Position(Kind.FORWARD, operator.length_hint(value))
    if issubclass(cls, io.IOBase) or not (integers := integers_of(value)):
        return None
    codes = [method.__code__ for method in methods_in_script(cls)]
    if any(code.co_name.lstrip("_").startswith("next") and code.co_argcount == 1 for code in codes):
        return _Position(Kind.SEEKABLE, integers)
    return _Position(Kind.FORWARD if hasattr(cls, "__next__") else Kind.OTHER, integers)
