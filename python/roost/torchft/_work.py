"""Runs all-reduces in order beside the trainer, and shows them to torch as Work."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch._C._distributed_c10d import Work
from torch.futures import Future

T = TypeVar("T")


class _Outcome(Future[Any]):
    """A callback may begin an all-reduce, so its turn must not depend on when the sum arrives."""

    def __init__(self, result: object, queue: ReduceQueue | None = None) -> None:
        super().__init__()
        self._result = result
        self._queue = queue
        self.job: concurrent.futures.Future[None] | None = None
        """Ends after the last callback."""

    def then(self, callback: Callable[[Future[Any]], T]) -> Future[T]:
        if self._queue is None or not self._queue.can_queue():
            return super().then(callback)
        turn = self._queue.submit(lambda: None, self._result).get_future()
        self.job = turn.job
        return Future.then(turn, callback)


class Task(Work):
    """Waiting for it also waits for the callbacks of its future."""

    def __init__(self, future: _Outcome) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._future.job is not None:
            try:
                self._future.job.result(timeout.total_seconds() if timeout else None)
            except concurrent.futures.TimeoutError:  # Not the built-in one before Python 3.11.
                raise TimeoutError(f"the all-reduce did not end within {timeout}") from None
        return True

    def is_completed(self) -> bool:
        return self._future.job is None or self._future.job.done()

    def get_future(self) -> _Outcome:
        return self._future


def finished(result: object) -> Task:
    future = _Outcome(result)
    future.set_result(result)
    return Task(future)


class ReduceQueue:
    """The participant is for one thread at a time, so drain this before any other use of it."""

    def __init__(self) -> None:
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "roost-allreduce")
        self._thread: int | None = None
        self._last: concurrent.futures.Future[None] | None = None
        self._is_closed = False

    def can_queue(self) -> bool:
        return not self._is_closed and threading.get_ident() != self._thread

    def submit(self, action: Callable[[], None], result: object) -> Task:
        """The action must not raise."""
        future = _Outcome(result, self)

        def run() -> None:
            self._thread = threading.get_ident()
            action()
            future.set_result(result)

        if threading.get_ident() == self._thread:  # A callback, which could not wait for its turn.
            run()
        else:
            self._last = future.job = self._executor.submit(run)
        return Task(future)

    def drain(self) -> None:
        if self._last is not None:
            self._last.result()
            self._last = None

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown()


def guarded(
    future: Future[T], default: T, timeout: timedelta, on_error: Callable[[Exception], None]
) -> Future[T]:
    outcome: Future[T] = Future()
    first = threading.Lock()

    def settle(value: Callable[[], T]) -> None:
        if first.acquire(blocking=False):
            timer.cancel()
            try:
                result = value()
            except Exception as error:
                on_error(error)
                result = default
            outcome.set_result(result)

    def expire() -> T:
        raise TimeoutError(f"a future did not complete within {timeout}")

    timer = threading.Timer(timeout.total_seconds(), settle, [expire])
    timer.daemon = True
    future.add_done_callback(lambda done: settle(done.value))
    if not first.locked():
        timer.start()
    return outcome
