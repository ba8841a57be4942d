"""Where a share's batch comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from roost.ft._data.keys import ShareKey
from roost.ft._script.positions import Kind, Positions
from roost.ft._script.variables import reach
from roost.ft._seeds import seed_generators
from roost.ft._state.fingerprints import fingerprint
from roost.ft._state.snapshot import References
from roost.ft._tensors import full_digest

_CHECKED_LOADS = 2


class Source:
    """Gives no batches, for a loop that makes its own."""

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        """Returns the batch, and the cursor to commit with it."""
        return None, None

    def expect(self, keys: Iterable[ShareKey]) -> None:
        """These are likely to be loaded next, in this order."""

    def commit(self, slot: int, cursor: Any) -> None:
        """The share that came with this cursor is in a committed step."""


class FunctionSource(Source):
    """Calls `data`. At first it also checks that the batch depends on the key alone."""

    def __init__(self, data: Callable[[ShareKey], Any]) -> None:
        self._data = data
        self._loads = 0

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        self._loads += 1
        if self._loads > _CHECKED_LOADS:
            return self._call(key), None
        positions = Positions(reach([("data", self._data)]))
        batch = self._call(key)
        # It may have been seeded from the key, or have skipped ahead to it.
        label = positions.first_moved(Kind.ANY)
        if label is not None and _digest(batch) != _digest(batch := self._call(key)):
            raise RuntimeError(
                f"data draws from `{label}`, and so gives two batches for one key. Every replica "
                "would train on the same draws; make the batch from key.number and key.seed "
                "alone, or give the Replica streams"
            )
        return batch, None

    def _call(self, key: ShareKey) -> Any:
        seed_generators(key.seed)
        return self._data(key)


def _digest(batch: Any) -> object:
    """Beside tensors, a batch may have such values as the time that it took to load."""
    tensors, values = fingerprint(batch, References(), in_full=True)
    return values if tensors == full_digest([]) else tensors
