"""Makes the batch of each share from the share's number alone."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from roost.ft import ShareKey


class Batches:
    """Cuts the tokens into sequences, and goes through them in a new order each epoch.

    The sequences are first put into one fixed, shuffled order, and the first `held_out` of those
    are never trained on. So they come from all over the data, and are the same for any seed.
    """

    def __init__(
        self, tokens: Path, dtype: str, seq_len: int, share_size: int, seed: int, held_out: int
    ) -> None:
        self.seq_len = seq_len
        self.held_out = held_out
        self._tokens = np.memmap(tokens, dtype, mode="r")
        self._share_size = share_size
        self._seed = seed
        self._sequences = (len(self._tokens) - 1) // seq_len

    def __call__(self, key: ShareKey) -> torch.Tensor:
        indices, count = [], self._sequences - self.held_out
        first = (key.number * key.data_ranks + key.data_rank) * self._share_size
        for number in range(first, first + self._share_size):
            epoch, position = divmod(number, count)
            indices.append(self.held_out + shuffled(position, count, f"{self._seed}/{epoch}"))
        return self._rows(indices)

    def validation(self, rank: int, ranks: int) -> Iterator[tuple[torch.Tensor, int]]:
        """Yields this rank's batches of held-out sequences, each with its number of real rows.

        Every rank gets equally many batches, since FSDP2 needs all of them in each forward pass.
        """
        size = self._share_size
        for start in range(0, self.held_out, size * ranks):
            indices = range(start + rank * size, min(start + (rank + 1) * size, self.held_out))
            yield self._rows(indices or [0]), len(indices)

    def _rows(self, indices: Sequence[int]) -> torch.Tensor:
        """Each row has one token more than a sequence, which is the last token's target."""
        # The key decides the order of the data, so stored runs depend on it.
        starts = (shuffled(index, self._sequences, "places") * self.seq_len for index in indices)
        rows = [self._tokens[start : start + self.seq_len + 1] for start in starts]
        return torch.from_numpy(np.stack(rows).astype(np.int64))


def shuffled(position: int, count: int, key: str) -> int:
    """Permutes range(count) without a table, so that a restart has nothing to rebuild.

    A Feistel network permutes a range of 4**k numbers; values past `count` go through it again.
    """
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(4):
            digest = hashlib.blake2b(f"{key}/{round_number}/{right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(digest.digest(), "little") & mask)
        position = left << half_bits | right
        if position < count:
            return position
