"""Large sums of floats, by the all-reduce that training uses.

Small parcels before and after it tell of inputs that have failed, and of who is alive.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from roost import _core
from roost.actor._runtime import process
from roost.rdma._station import listening_address
from roost.tensor._errors import Failure, Spoiled
from roost.tensor._parcels import settle
from roost.tensor._team import Peer

if TYPE_CHECKING:
    from roost.tensor._lane import Command, Lane

_MOST_CIRCLES = 8


def sum_floats(
    lane: Lane,
    command: Command,
    key: int,
    peers: Sequence[Peer],
    prepare: Callable[[], tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:
    """`prepare` gives the addend and the result, which are flat, in fp32, and may be one."""
    prepared: list[Any] = []

    def get_ready() -> tuple[bytes, int]:
        prepared.extend((*prepare(), circle := _circle_for(lane, tuple(peers))))
        settle(prepared[0])
        return circle.endpoint, circle.epoch

    courier = lane.courier
    courier.announce((key, "ready"), peers, lane.attempt(command, get_ready))
    cards = lane.attempt(command, lambda: courier.hear((key, "ready"), peers))
    if isinstance(cards, Failure):  # Others may have heard all, from one that died while telling.
        courier.announce((key, "done"), peers, cards)
        with contextlib.suppress(Spoiled, _core.RoostError):
            courier.hear((key, "done"), peers)
        raise Spoiled(cards)
    addend, result, circle = prepared
    epochs = {theirs for _, theirs in cards}
    epoch = max(epochs) if len(epochs) == 1 and 0 not in epochs else key

    def add() -> None:
        if epoch == key:
            circle.join(epoch, [endpoint for endpoint, _ in cards])
        joined.set()
        circle.sum(*(to_dlpack(each.view(torch.uint8)) for each in (addend, result)))

    def add_and_tell() -> None:
        outcome = lane.attempt(command, add)
        joined.set()
        courier.announce((key, "done"), peers, outcome)

    def abort() -> None:
        joined.wait()
        circle.abort(epoch)

    joined = threading.Event()
    threading.Thread(target=add_and_tell, daemon=True).start()
    # Nobody goes on, and changes or frees what it has sent, before all have read that.
    courier.hear((key, "done"), peers, on_failure=abort)
    return result  # type: ignore[no-any-return]


def _circle_for(lane: Lane, peers: tuple[Peer, ...]) -> _core.Circle:
    circles = lane.circles
    if (circle := circles.pop(peers, None)) is None:
        if len(circles) == _MOST_CIRCLES:
            del circles[next(iter(circles))]
        # Communicators that run at the same time can deadlock, so only one stream has any.
        circle = _core.Circle(listening_address(), process().core.token, lane.is_main)
    circles[peers] = circle
    return circle
