"""TorchFT's default transport."""

from __future__ import annotations

from datetime import timedelta

from roost.torchft.checkpointing.transport import CheckpointTransport, T


class HTTPTransport(CheckpointTransport[T]):
    def __init__(self, timeout: timedelta, num_chunks: int = 0) -> None:
        """The arguments have no effect."""
