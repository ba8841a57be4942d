"""Results that have not arrived yet."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import threading
import time
import warnings
from asyncio import _get_running_loop
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from roost import _core
from roost._common.timeouts import check_seconds
from roost.actor._errors import error_from
from roost.actor._runtime import Process, process
from roost.actor._serialization.bodies import Body
from roost.actor._waiting import Pending, block, suspend, this_thread, waker_of

P = ParamSpec("P")
R = TypeVar("R")

_QUICK_SECONDS = 100e-6

ValueOrError = tuple[Any, BaseException | None]


class Future(Pending[ValueOrError], Generic[R]):
    """The outcome of something under way. Call `get()` or `await` it, any number of times."""

    __slots__ = ("__weakref__", "_outcome")

    def __init__(self) -> None:
        raise TypeError("futures come from Roost's own calls and cannot be constructed")

    def get(self, timeout: float | None = None) -> R:
        """Blocks until the result is there and returns it, or raises the error.

        Args:
            timeout: The seconds after which it raises TimeoutError. That cancels nothing, and one
                may wait again.
        """
        value, error = self._outcome or self._wait(timeout)
        if error is None:
            return value  # type: ignore[no-any-return]
        try:
            raise error.with_traceback(None)
        finally:
            del self, error  # Or the traceback would form a cycle that holds the caller's frames.

    result = get
    """The same as `get`."""

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Blocks as `get` does, and returns what that would raise, or None."""
        return (self._outcome or self._wait(timeout))[1]

    def as_asyncio(self) -> asyncio.Future[R]:
        """Wraps it in a future of the running loop. Cancelling that cancels nothing else."""
        return asyncio.get_running_loop().create_task(self._wait_async())

    def __await__(self) -> Generator[Any, None, R]:
        return self._wait_async().__await__()

    def __reduce__(self) -> Any:
        raise TypeError("a Future cannot be sent; send its result, or use a Channel")

    def _begin(self, here: Process) -> None:
        self._here = here
        self._outcome: ValueOrError | None = None

    def _take(self) -> Any:
        """Gives what has arrived, or None. Threads may race through this and `_decode`."""
        raise NotImplementedError

    def _decode(self, arrived: Any) -> R:
        raise NotImplementedError

    def _poll(self) -> ValueOrError | None:
        if self._outcome is None and (arrived := self._take()) is not None:
            outcome: ValueOrError
            try:
                outcome = (self._decode(arrived), None)
            except Exception as error:
                outcome = (None, error)
            self._outcome = self._outcome or outcome
        return self._outcome

    def _wait(self, timeout: float | None) -> ValueOrError:
        timeout = math.inf if timeout is None else check_seconds(timeout)
        if _get_running_loop() is not None:
            warnings.warn("Future.get() blocks the running event loop; await it", stacklevel=4)
        try:
            if (outcome := block(self, timeout)) is None:
                raise TimeoutError(f"no result within {timeout} s")
        except BaseException:
            self._abandon()
            raise
        return outcome

    async def _wait_async(self) -> R:
        try:
            await suspend(self)
        except BaseException:
            self._abandon()
            raise
        return self.get()


class CallFuture(Future[R]):
    """Decodes what all ranks returned, or raises the error of the lowest that did not."""

    __slots__ = ("_call", "_convert", "_name", "_to")

    def __init__(
        self,
        here: Process,
        call: _core.Call,
        to: _core.Recipient | None,
        name: tuple[str, str],
        convert: Callable[[list[Body]], R],
    ) -> None:
        self._here = here
        self._outcome = None
        self._call = call
        self._to = to
        self._name = name
        self._convert = convert

    def _wait(self, timeout: float | None) -> ValueOrError:
        # Most calls end within one wait, which this takes without the rest of the machinery.
        if timeout is None and self._to is not None and _get_running_loop() is None:
            if (while_waiting := this_thread.while_waiting) is not None:
                while_waiting()
            self._here.core.wait_for_call(self._call, this_thread.doorbell, 0.05)
            if (outcome := self._poll()) is not None:
                return outcome
        return super()._wait(timeout)

    async def _wait_async(self) -> R:
        """To be woken through another program's loop takes several times as long as a call.

        So if calls have been quick, it gives the other tasks a turn and then spins for a moment.
        """
        waker, start = waker_of(asyncio.get_running_loop()), time.monotonic()
        if not (self._call.done() or waker.reads_sockets):
            if waker.answers_come_quickly and not waker.sleepers:
                await asyncio.sleep(0)
                self._here.core.spin_for_call(self._call, waker.spinning_doorbell)
                if self._poll() is not None:
                    return self.get()
            try:
                return await super()._wait_async()
            finally:
                waker.answers_come_quickly = time.monotonic() - start < _QUICK_SECONDS
        return await super()._wait_async()

    def _without_result(self) -> Future[bool]:
        return CallFuture(self._here, self._call, self._to, self._name, lambda bodies: True)

    def _take(self) -> Any:
        return self._call.results()

    def _decode(self, arrived: Any) -> R:
        if type(arrived) is list:
            return self._convert(arrived)
        rank, outcome, body = arrived
        raise error_from(rank, outcome, body, *self._name)

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._call.subscribe(doorbell)

    def _tag(self) -> int:
        return self._call.id

    def _note_wait(self, actor: int) -> None:
        if self._to is not None:
            self._here.core.note_wait(actor, self._to, self._call.id)


class AllDone(Future[None]):
    """Resolves once the calls are over, however they went."""

    def __init__(self, here: Process, calls: Sequence[_core.Call]) -> None:
        self._begin(here)
        self._calls = calls

    def _take(self) -> Any:
        return all(call.done() for call in self._calls) or None

    def _decode(self, arrived: Any) -> None:
        return None

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        for call in self._calls:
            call.subscribe(doorbell)


class Promise(Future[R]):
    """A future that Python code resolves."""

    def __init__(self, here: Process) -> None:
        self._begin(here)
        self._lock = threading.Lock()
        self._doorbells: list[_core.Doorbell] = []

    def _resolve(self, action: Callable[[], R]) -> Promise[R]:
        outcome: ValueOrError
        try:
            outcome = (action(), None)
        except BaseException as error:
            outcome = (None, error)
        with self._lock:
            self._outcome = outcome
            for doorbell in self._doorbells:
                doorbell.ring()
        return self

    def _take(self) -> None:
        return None

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        with self._lock:
            if doorbell not in self._doorbells:
                self._doorbells.append(doorbell)


def resolved(value: R) -> Future[R]:
    return Promise[R](process())._resolve(lambda: value)


def in_background(action: Callable[[], R]) -> Future[R]:
    """Runs `action` on a thread of its own, as part of the calling actor."""
    promise = Promise[R](process())
    arguments = (promise._resolve, action)
    threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
    return promise


def returns_future(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Future[R]]:
    """Decorates an async function, so that a call starts it at once and returns a Future.

    It runs on a thread and an event loop of its own.
    """

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
        coroutine = function(*args, **kwargs)
        return in_background(lambda: asyncio.run(coroutine))

    return start
