"""The transport that TorchFT's examples choose."""

from __future__ import annotations

from datetime import timedelta

from roost.torchft.checkpointing.transport import CheckpointTransport, T


class PGTransport(CheckpointTransport[T]):
    def __init__(
        self, pg: object, timeout: timedelta, device: object, state_dict: object = None
    ) -> None:
        """The arguments have no effect."""
