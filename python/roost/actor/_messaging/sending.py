"""Sends messages to meshes, and holds the sender up while a receiver's mailbox is full."""

from __future__ import annotations

from typing import Any

from roost import _core
from roost.actor._messaging.future import Future, resolved
from roost.actor._runtime import Process, Procs
from roost.actor._serialization.bodies import Packed
from roost.actor._shape import Mesh
from roost.actor._waiting import Pending, block
from roost.config import duration_of


class _Credit(Pending[bool]):
    def __init__(self, here: Process, to: _core.Recipient) -> None:
        self._here = here
        self._to = to

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._doorbell = doorbell

    def _poll(self) -> bool | None:
        return self._here.core.has_credit(self._to, self._doorbell) or None

    def _note_wait(self, actor: int) -> None:
        self._here.core.note_wait(actor, self._to, 0)


def wait_for_credit(here: Process, to: _core.Recipient, name: str) -> None:
    timeout = duration_of("mailbox_timeout")
    if block(_Credit(here, to), timeout) is None:
        raise TimeoutError(
            f"{name} has had a full mailbox for {timeout:g} s, the setting mailbox_timeout; "
            "it may be stuck, or waiting for this sender"
        )


def call(
    here: Process, to: _core.Recipient, name: str, body: Packed, gather: _core.Gather
) -> _core.Call:
    while (started := here.core.try_call(to, body, gather)) is None:
        wait_for_credit(here, to, name)
    return started


def cast(here: Process, to: _core.Recipient, name: str, body: Packed, sender: int) -> None:
    while not here.core.try_cast(to, body, sender):
        wait_for_credit(here, to, name)


class RemoteMesh(Mesh):
    """A reference to procs or actors. It can be sent in messages, even before they have started."""

    def __init__(self, name: str, procs: Procs, region: _core.Region, mailbox: int) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a mesh's name is a text, not {name!r}")
        self._name = name
        self._procs = procs
        self._region = region
        self._mailbox = mailbox
        self._started: Future[bool] | None = None

    @property
    def initialized(self) -> Future[bool]:
        """Resolves when all ranks have started. For a copy from a message it resolves at once."""
        return self._started or resolved(True)

    def _destination(self, ranks: list[int] | None = None) -> _core.Destination:
        return self._procs.destination(ranks or self._region.ranks(), self._mailbox)

    def _recipient(
        self, kind: _core.MessageKind, name: str, index: int | None = None
    ) -> _core.Recipient:
        """Addresses all ranks, or only the one at `index`."""
        to = self._destination(None if index is None else [self._region.rank_at(index)])
        return _core.Recipient(to, kind, name, self._region, index or 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._own_state(), "_started": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}, {self.extent})"
