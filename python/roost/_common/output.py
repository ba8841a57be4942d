"""Keeps a job running when its output fails: the reader or terminal is gone, or the disk full."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from roost._common.printable import printable

_PIPE_BYTES = 1 << 20  # The most that a pipe holds.
_originals: dict[int, int] = {}  # The original target of each descriptor that is relayed.


def say(text: str) -> None:
    """Prints a line. A reader that has gone away, as `head` does, does not stop the job."""
    ignore_failed_writes()
    print(printable(text) + "\n", end="", flush=True)  # One write keeps the line whole.


@functools.cache
def ignore_failed_writes() -> None:
    """Makes this process's standard output and error drop what they cannot write.

    The streams are changed in place, since loggers keep references to them.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            raw: Any = getattr(stream.buffer, "raw", stream.buffer)
            raw.write = functools.partial(_write_or_drop, raw)


def _write_or_drop(raw: io.FileIO, content: bytes) -> int | None:
    try:
        return io.FileIO.write(raw, content)
    except OSError:
        return len(content)


@contextlib.contextmanager
def relaying_pipes() -> Iterator[None]:
    """Relays piped output through pipes that stay open, so that no child process gets SIGPIPE.

    The children must have ended before the block does.
    """
    piped = [each for each in (1, 2) if _is_pipe(each)]
    # One pipe for both keeps their order.
    is_one = len(piped) == 2 and os.path.sameopenfile(1, 2)
    with contextlib.ExitStack() as stack:
        for descriptors in [piped] if is_one else [[each] for each in piped]:
            stack.enter_context(_relaying(descriptors))
        yield


def die(message: str) -> NoReturn:
    """Prints the message and ends the process without any cleanup. Any thread may call it."""
    with contextlib.suppress(OSError):
        os.write(_originals.get(2, 2), f"{printable(message)}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _is_pipe(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return False


@contextlib.contextmanager
def _relaying(descriptors: list[int]) -> Iterator[None]:
    target, (reading, writing), ended = os.dup(descriptors[0]), os.pipe(), threading.Event()
    for each in descriptors:
        _originals[each] = target
        os.dup2(writing, each)
    os.close(writing)
    thread = threading.Thread(
        target=_relay, args=(reading, target, ended), name="roost-relay", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        for each in descriptors:
            os.dup2(_originals.pop(each), each)
        ended.set()
        thread.join()
        os.close(reading)
        os.close(target)


def _relay(reading: int, target: int, ended: threading.Event) -> None:
    """Copies until `ended` is set. A leftover child could hold off the end of the file for ever."""
    is_last = False
    while not is_last:
        is_last = ended.is_set()
        if not _is_ready(reading, select.POLLIN, 0 if is_last else 100):
            continue
        if not (rest := os.read(reading, _PIPE_BYTES)):
            return
        with contextlib.suppress(OSError):
            while rest and _is_ready(target, select.POLLOUT, None):  # It may be non-blocking.
                rest = rest[os.write(target, rest) :]


def _is_ready(descriptor: int, event: int, milliseconds: int | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(milliseconds))
