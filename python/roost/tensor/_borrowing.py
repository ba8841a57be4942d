"""Lets one stream use a tensor of another."""

from __future__ import annotations

import weakref

from roost.tensor._commands import Alias, AwaitSignal, Signal
from roost.tensor._errors import calling_site
from roost.tensor._handles import Ban, Handle, Memory, new_handle, note_writes
from roost.tensor._outbox import outbox
from roost.tensor._places import Place, Stream
from roost.tensor._tensor import Tensor, wrap


class Borrow:
    """It ends at `drop`, at the end of a `with`, or once it and the borrowed tensor are gone."""

    def __init__(self, original: Handle, borrower: Place, memory: Memory, mutable: bool) -> None:
        site, owner, stream = calling_site(), original.place.stream, borrower.stream
        self._original: Handle | None = original
        self._borrower = borrower
        self._borrowed = weakref.ref(memory)
        reason = f"{stream} has borrowed{' to change it' * mutable}; drop the borrow first"
        self._ban = Ban(not mutable, reason, site)
        self._over = Ban(False, f"was borrowed from {owner}, and the borrow has been dropped", site)
        original.memory.bans += (self._ban,)
        if not mutable:
            memory.bans += (Ban(True, "is borrowed only to be read; give mutable=True", site),)
        memory.borrow = self
        _order(original.place, borrower, original)

    def drop(self) -> None:
        """The original's stream waits for all that the other has been given so far."""
        memory = self._borrowed()
        if self._original is not None and memory is not None and memory.lent:
            raise TypeError("the borrowed tensor has been borrowed in turn; drop that borrow first")
        self._end()

    def _end(self) -> None:
        original, self._original = self._original, None
        if original is None:
            return
        if (memory := self._borrowed()) is not None:
            memory.bans += (self._over,)
        original.memory.bans = tuple(ban for ban in original.memory.bans if ban is not self._ban)
        original.memory.lent -= 1
        _order(self._borrower, original.place, original)

    __del__ = _end

    def __enter__(self) -> Borrow:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()


def borrow(stream: Stream, tensor: Tensor, mutable: bool) -> tuple[Tensor, Borrow]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only a distributed tensor can be borrowed, not a {type(tensor).__name__}")
    original = tensor._handle
    if original.place.stream is stream:
        raise ValueError(f"the tensor belongs to {stream} already")
    for ban in original.memory.bans:
        if not ban.allows_reading:
            raise TypeError(f"borrow needs a tensor that {ban}")
    if mutable:
        note_writes([original], "a mutable borrow")
    handle = new_handle(original.place.on(stream), original.spec)
    original.memory.lent += 1
    made = Borrow(original, handle.place, handle.memory, mutable)
    outbox.issue(handle.place, Alias(calling_site(), handle.number, original.number))
    return wrap(handle), made


def _order(first: Place, then: Place, tensor: Handle) -> None:
    key, is_on_gpu = next(outbox.numbers), tensor.spec.facts.device.type == "cuda"
    outbox.add(first, Signal(key, is_on_gpu))
    outbox.add(then, AwaitSignal(key, is_on_gpu))
