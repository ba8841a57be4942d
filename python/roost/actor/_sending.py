"""Sends letters, and holds the sender up while a receiver's mailbox is full."""

from __future__ import annotations

from roost import _core
from roost.actor._pickling import Packed
from roost.actor._runtime import Process
from roost.actor._waiting import Pending, block
from roost.config import _seconds


class _Credit(Pending[bool]):
    def __init__(self, here: Process, to: _core.Addressed) -> None:
        self._here = here
        self._to = to

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._doorbell = doorbell

    def _poll(self) -> bool | None:
        return self._here.core.has_credit(self._to, self._doorbell) or None

    def _note_wait(self, actor: int) -> None:
        self._here.core.note_wait(actor, self._to, 0)


def wait_for_credit(here: Process, to: _core.Addressed, name: str) -> None:
    timeout = _seconds("mailbox_timeout")
    if block(_Credit(here, to), timeout) is None:
        raise TimeoutError(
            f"{name} has had a full mailbox for {timeout:g} s, the setting mailbox_timeout; "
            "it may be stuck, or waiting for this sender"
        )


def call(
    here: Process, to: _core.Addressed, name: str, body: Packed, gather: _core.Gather
) -> _core.Call:
    while (started := here.core.try_call(to, body, gather)) is None:
        wait_for_credit(here, to, name)
    return started


def cast(here: Process, to: _core.Addressed, name: str, body: Packed, sender: int) -> None:
    while not here.core.try_cast(to, body, sender):
        wait_for_credit(here, to, name)
