"""Channels, which carry messages to a receiver that is not an actor."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any, Generic, NoReturn, TypeVar

from roost import _core
from roost.actor._errors import pack_exception, unpack_exception
from roost.actor._messaging.future import Future, ValueOrError
from roost.actor._messaging.sending import cast
from roost.actor._runtime import Proc, Process, process, running, running_actor_id
from roost.actor._serialization.bodies import Packed, pack, unpack
from roost.actor._shape import NO_DIMENSIONS

T = TypeVar("T")

_VALUE, _EXCEPTION = "port.send", "port.exception"


class Port(Generic[T]):
    """The sending end of a channel. It can itself be sent to any proc."""

    return_undeliverable = True
    """If false, what is sent after the receiver has gone is dropped, and is no failure."""
    _once = False
    _used = False

    def send(self, value: T) -> None:
        """Sends a value. It waits only while the receiver's mailbox is full."""
        self._send_once(_VALUE, pack(value))

    def exception(self, exception: BaseException) -> None:
        """Sends an exception, which the receiver raises."""
        self._send_once(_EXCEPTION, pack_exception(exception, wrapped_as=None))

    def _send_once(self, name: str, body: Packed) -> None:
        if self._used:
            raise RuntimeError("this port takes one message, and was already used")
        self._deliver(name, body)
        self._used = self._once

    def _deliver(self, name: str, body: Packed) -> None:
        raise NotImplementedError

    def _raise_remotely(self, error: BaseException, call_name: str) -> None:
        self._send_once(_EXCEPTION, pack_exception(error, wrapped_as=call_name))


class _ChannelPort(Port[T]):
    def __init__(self, proc: Proc, mailbox: int, once: bool) -> None:
        self._proc = proc
        self._mailbox = mailbox
        self._once = once

    def _deliver(self, name: str, body: Packed) -> None:
        rank = 0 if (current := running.get()) is None else current[1].index
        receiver = self._proc.destination(self._mailbox)
        to = _core.Recipient(receiver, _core.MessageKind.PORT, name, NO_DIMENSIONS, rank)
        sender = running_actor_id() if self.return_undeliverable else 0
        cast(process(), to, "the port's receiver", body, sender)


class ResponsePort(Port[T]):
    """Answers one call."""

    _once = True

    def __init__(self, address: _core.ReplyAddress) -> None:
        self._address = address

    def _deliver(self, name: str, body: Packed) -> None:
        outcome = _core.Outcome.RETURNED if name == _VALUE else _core.Outcome.RAISED
        process().core.reply(self._address, outcome, body)

    def __reduce__(self) -> tuple[Any, ...]:
        here = process()
        here.core.lend(self._address)
        return ResponsePort._take_over, (self._address, here.proc, self._used)

    @staticmethod
    def _take_over(address: _core.ReplyAddress, lender: Proc, used: bool) -> ResponsePort[Any]:
        port = ResponsePort[Any](address)
        port._used = used
        if not used:
            process().core.take_over(address, lender.destination(0), running_actor_id())
        return port


class DroppingPort(Port[T]):
    """The response port of a broadcast. An exception has nobody to go to, and fails the sender."""

    def send(self, value: T) -> None:
        pass

    def exception(self, exception: BaseException) -> None:
        raise exception


def _close_port(here: Process, mailbox: int) -> None:
    if not here.forked:  # A child would write into its parent's links.
        here.core.close_port(mailbox)


class PortReceiver(Generic[T]):
    """The receiving end of a channel. Dropping it closes the channel."""

    def __init__(self, here: Process, mailbox: int, once: bool) -> None:
        self._here = here
        self._mailbox = mailbox
        self._once = once
        self._close = weakref.finalize(self, _close_port, here, mailbox)
        self._close.atexit = False
        self._lock = threading.RLock()
        # Messages that were taken for futures that then gave up.
        self._returned: collections.deque[_core.Delivery] = collections.deque()
        self._waiters: weakref.WeakKeyDictionary[_Received[Any], None] = weakref.WeakKeyDictionary()

    def recv(self) -> Future[T]:
        """Gives a future for the next value.

        Futures get values in the order of these calls. One that times out gives up its place.
        """
        return _Received(self, ranked=False)

    def ranked(self) -> RankedPortReceiver[T]:
        """Gives a receiver for the same channel, whose values come as `(rank, value)`."""
        return RankedPortReceiver(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PortReceiver cannot be sent; send its Port")


class RankedPortReceiver(Generic[T]):
    """Gives each value with the rank that its sender had in the message that it was handling."""

    def __init__(self, receiver: PortReceiver[T]) -> None:
        self._receiver = receiver

    def recv(self) -> Future[tuple[int, T]]:
        return _Received(self._receiver, ranked=True)


class _Received(Future[T]):
    """Takes nothing until it or a later one is waited for, so an abandoned one loses nothing."""

    def __init__(self, receiver: PortReceiver[Any], ranked: bool) -> None:
        if not receiver._close.alive and not receiver._returned:
            raise ValueError("this channel takes one message, and was already used")
        self._begin(receiver._here)
        self._receiver = receiver
        self._ranked = ranked
        self._lock = threading.RLock()
        self._message: _core.Delivery | None = None
        self._doorbell: _core.Doorbell | None = None
        with receiver._lock:
            receiver._waiters[self] = None

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._doorbell = doorbell
        self._here.core.subscribe(self._receiver._mailbox, doorbell)

    def _poll(self) -> ValueOrError | None:
        with self._lock:  # A message's body can be taken only once.
            return super()._poll()

    def _take(self) -> Any:
        receiver = self._receiver
        with receiver._lock:
            if self._message is None:
                receiver._waiters.setdefault(self)
            while self._message is None:
                if receiver._returned:
                    message: _core.Delivery | None = receiver._returned.popleft()
                elif not receiver._close.alive:
                    return ValueError("this channel takes one message, and was already used")
                elif (message := self._here.core.take(receiver._mailbox)) is None:
                    return None
                first = next(iter(receiver._waiters))
                del receiver._waiters[first]
                first._message = message
                if first is not self and first._doorbell is not None:
                    first._doorbell.ring()
                if receiver._once:
                    receiver._close()
            return self._message

    def _decode(self, arrived: Any) -> Any:
        if isinstance(arrived, ValueError):
            raise arrived
        if arrived.name == _EXCEPTION:
            raise unpack_exception(arrived.take_body())
        value = unpack(arrived.take_body())
        return (arrived.index, value) if self._ranked else value

    def _abandon(self) -> None:
        receiver = self._receiver
        with self._lock, receiver._lock:
            receiver._waiters.pop(self, None)
            if self._message is not None and self._outcome is None:
                receiver._returned.append(self._message)
                self._message = None
                for waiting in receiver._waiters:
                    if waiting._doorbell is not None:
                        waiting._doorbell.ring()


class Channel(Generic[T]):
    """Carries values from any proc to one receiver, which need not be an actor."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[T], PortReceiver[T]]:
        """Opens a channel to this process.

        Values arrive in the order in which each process sent them.

        Args:
            once: Lets the channel carry only one message.
        """
        here = process()
        mailbox = here.core.open_port()
        return _ChannelPort(here.proc, mailbox, once), PortReceiver(here, mailbox, once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[T], RankedPortReceiver[T]]:
        """Like `open`, but each value comes with the rank of its sender."""
        port, receiver = Channel[T].open(once)
        return port, receiver.ranked()
