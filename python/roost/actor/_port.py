"""Channels: messages to a receiver that is not an actor."""

from __future__ import annotations

import functools
import pickle
import weakref
from typing import Any, Generic, NoReturn, TypeVar

from roost import _core
from roost.actor._future import Future
from roost.actor._pickling import dumps
from roost.actor._runtime import Procs, process

T = TypeVar("T")


class Port(Generic[T]):
    """The sending end of a channel. It can itself be sent to any proc."""

    def __init__(self, procs: Procs, rank: int, mailbox: int) -> None:
        self._procs = procs
        self._rank = rank
        self._mailbox = mailbox

    def send(self, value: T) -> None:
        """Waits only while the receiver is full. The value is dropped if the receiver is gone."""
        to = self._procs.destination([self._rank], self._mailbox)
        body = dumps(value)
        process().wait_for_credit(to, "the port's receiver")
        process().core.cast(to, _core.LetterKind.POST, body)


class PortReceiver(Generic[T]):
    """The receiving end of a channel. Dropping it closes the channel."""

    def __init__(self, core: _core.Runtime, mailbox: int) -> None:
        self._core = core
        self._mailbox = mailbox
        weakref.finalize(self, core.close_port, mailbox)

    def recv(self) -> Future[T]:
        """Takes the next value when the future is waited for, so an abandoned one loses none."""
        return Future._of(
            lambda: self._core.take(self._mailbox),
            functools.partial(self._core.subscribe, self._mailbox),
            lambda delivery: pickle.loads(delivery.body),
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PortReceiver cannot be sent; send its Port")


class Channel:
    @staticmethod
    def open() -> tuple[Port[Any], PortReceiver[Any]]:
        """Values arrive in the order in which each process sent them."""
        here = process()
        mailbox = here.core.open_port()
        return Port(here.procs, here.core.rank, mailbox), PortReceiver(here.core, mailbox)
