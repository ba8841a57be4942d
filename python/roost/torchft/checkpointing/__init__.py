"""The transports that programs pass to a Manager. Roost heals over its own links instead."""

from roost.torchft.checkpointing.http_transport import HTTPTransport
from roost.torchft.checkpointing.transport import CheckpointTransport

__all__ = ["CheckpointTransport", "HTTPTransport"]
