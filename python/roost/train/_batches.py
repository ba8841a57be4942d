"""The batch of each share, from the share's number alone."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
import torch

from roost.ft import ShareKey


class Batches:
    """Cuts the tokens into sequences, and goes through them in a new order each epoch."""

    def __init__(self, tokens: Path, dtype: str, seq_len: int, share_size: int, seed: int) -> None:
        self._tokens = np.memmap(tokens, dtype, mode="r")
        self._seq_len = seq_len
        self._share_size = share_size
        self._seed = seed
        self._sequences = (len(self._tokens) - 1) // seq_len

    def __call__(self, key: ShareKey) -> torch.Tensor:
        """Each row has one token more than a sequence: the last one's target."""
        rows = []
        first = (key.number * key.data_ranks + key.data_rank) * self._share_size
        for number in range(first, first + self._share_size):
            epoch, position = divmod(number, self._sequences)
            start = shuffled(position, self._sequences, f"{self._seed}/{epoch}") * self._seq_len
            rows.append(self._tokens[start : start + self._seq_len + 1])
        return torch.from_numpy(np.stack(rows).astype(np.int64))


def shuffled(position: int, count: int, key: str) -> int:
    """A permutation of range(count) that takes no memory, so a restart need not rebuild it.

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
