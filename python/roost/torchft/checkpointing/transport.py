"""What the transports have in common."""

from __future__ import annotations

from typing import Any, Generic, NoReturn, TypeVar

__all__ = ["CheckpointTransport"]

T = TypeVar("T")


class CheckpointTransport(Generic[T]):
    """A Manager accepts one and does not use it. It opens no port, and moves no state itself."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "Roost moves state only when a Manager heals, over links that demand the job's token"
        )

    metadata = send_checkpoint = recv_checkpoint = _refuse

    def disallow_checkpoint(self) -> None:
        """Nothing is ever served."""

    def shutdown(self, wait: bool = True) -> None:
        """Nothing is held."""
