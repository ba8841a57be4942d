"""Results that have not arrived yet."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from roost import _core
from roost.actor._errors import SupervisionError, unpack_exception
from roost.actor._waiting import Subscribe, block, suspend

R = TypeVar("R")
Raw = TypeVar("Raw")


class Future(Generic[R]):
    """The outcome of something under way. Call `get()` or `await` it, any number of times."""

    _poll: Callable[[], Any]
    _subscribe: Subscribe
    _decode: Callable[[Any], R]
    _lock: threading.RLock
    _outcome: tuple[Any, Exception | None] | None

    def __init__(self) -> None:
        raise TypeError("futures come from Roost's own calls and cannot be constructed")

    @staticmethod
    def _of(
        poll: Callable[[], Raw | None], subscribe: Subscribe, decode: Callable[[Raw], R]
    ) -> Future[R]:
        future: Future[R] = object.__new__(Future)
        future._poll, future._subscribe, future._decode = poll, subscribe, decode
        future._lock = threading.RLock()
        future._outcome = None
        return future

    def get(self, timeout: float | None = None) -> R:
        """Blocks for the result. A TimeoutError cancels nothing, and one may wait again."""
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"the timeout must be a finite number of seconds, not {timeout}")
        outcome = block(self._settle, self._subscribe, math.inf if timeout is None else timeout)
        if outcome is None:
            raise TimeoutError(f"no result within {timeout} s")
        return self._unwrap(outcome)

    def __await__(self) -> Generator[Any, None, R]:
        return self._unwrap((yield from suspend(self._settle, self._subscribe).__await__()))

    def _settle(self) -> tuple[Any, Exception | None] | None:
        with self._lock:
            if self._outcome is None and (raw := self._poll()) is not None:
                try:
                    self._outcome = (self._decode(raw), None)
                except Exception as error:
                    self._outcome = (None, error)
            return self._outcome

    def _unwrap(self, outcome: tuple[R, Exception | None]) -> R:
        value, error = outcome
        if error is not None:
            raise error.with_traceback(None)
        return value


def when_answered(call: _core.Call, decode: Callable[[list[_core.Answer | None]], R]) -> Future[R]:
    return Future._of(lambda: call.answers() if call.done() else None, call.subscribe, decode)


def when_returned(
    call: _core.Call, mesh_name: str, method: str, decode: Callable[[list[bytes]], R]
) -> Future[R]:
    """Decodes what the ranks returned, or raises the error of the lowest that did not."""

    def check(answers: list[_core.Answer | None]) -> R:
        for rank, answer in enumerate(answers):
            if answer is None or answer.outcome is _core.Outcome.RETURNED:
                continue
            if answer.outcome is _core.Outcome.RAISED:
                raise unpack_exception(answer.body, f"{mesh_name}.{method}")
            raise SupervisionError(
                f"The actor {mesh_name} and all its descendants have failed. "
                f"Rank {rank} of the call: {answer.body.decode(errors='replace')}",
                endpoint=f"{mesh_name}.{method}()",
            )
        return decode([answer.body for answer in answers if answer is not None])

    return when_answered(call, check)
