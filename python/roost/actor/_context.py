"""Which actor, and which message, the running code belongs to."""

from __future__ import annotations

from contextvars import ContextVar

from roost.actor._shape import Extent, Point

running_actor: ContextVar[int | None] = ContextVar("running_actor", default=None)
message_rank: ContextVar[tuple[int, Extent] | None] = ContextVar("message_rank", default=None)


def current_rank() -> Point:
    """This actor's position in the slice that the current message was sent to."""
    return Point(*(message_rank.get() or (0, Extent([], []))))


def current_size() -> dict[str, int]:
    """The extent of the slice that the current message was sent to."""
    return dict(current_rank().extent)
