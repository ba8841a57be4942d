"""Batches from iterables, one for each slot of a step."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from roost.ft._data.keys import ShareKey, StreamKey
from roost.ft._data.sources import Source
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._state import pickles


class StreamSource(Source):
    """Any replica can take a slot over, since its cursor is committed with each share.

    A cursor is how many batches the slot has given, and any pickled state of its stream. A stream
    without a state is opened anew, and read up to the cursor.
    """

    def __init__(
        self, factory: Callable[[StreamKey], Any], slots: int, seed: int, cursors: dict[int, Any]
    ) -> None:
        self._factory = factory
        self._slots = slots
        self._seed = seed
        self._cursors = cursors
        self._open: dict[int, tuple[int, Any, Iterator[Any]]] = {}

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        position, saved = self._cursors.get(slot, (0, None))
        seed = derive_seed(self._seed, "stream", slot, key.data_rank)
        reached, stream, batches = self._open.get(slot, (position + 1, None, iter(())))
        if reached > position or (reached < position and saved is not None):
            seed_generators(seed)
            stream = self._factory(
                StreamKey(slot, self._slots, key.data_rank, key.data_ranks, seed)
            )
            if saved is not None:
                stream.load_state_dict(pickles.loads(saved))
            reached, batches = 0 if saved is None else position, iter(stream)

        def draw(index: int) -> Any:
            seed_generators(derive_seed(seed, index))
            try:
                return next(batches)
            except StopIteration:
                raise RuntimeError(
                    f"the stream of slot {slot} ended after {index} batches; make it start over, "
                    "or take fewer steps"
                ) from None

        (batch,) = collections.deque(map(draw, range(reached, position + 1)), maxlen=1)
        self._open[slot] = (position + 1, stream, batches)
        saves = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        return batch, (position + 1, pickle.dumps(stream.state_dict()) if saves else None)

    def commit(self, slot: int, cursor: Any) -> None:
        self._cursors[slot] = cursor
