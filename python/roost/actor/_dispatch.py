"""Runs one actor on its own thread: its constructor, its letters, and its meshes' failures."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import pickle
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from roost import _core
from roost._core import Delivery, LetterKind, Outcome
from roost.actor._context import message_rank, running_actor
from roost.actor._endpoint import is_async
from roost.actor._errors import MeshFailure, format_traceback, pack_exception
from roost.actor._pickling import dumps
from roost.actor._runtime import Process
from roost.actor._waiting import block, suspend, while_blocked

T = TypeVar("T")


class _Ended(BaseException):
    """Unwinds an actor that has ended while it was waiting."""


def run_to_end(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine that never suspends, without an event loop."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError("the coroutine suspended")


def complete(result: Any) -> Any:
    """For callbacks that may be async, on a thread without an event loop."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


class ActorThread(threading.Thread):
    """Sync and async actors share this code. For a sync one it blocks instead of suspending."""

    def __init__(self, here: Process, order: Delivery) -> None:
        super().__init__(name="roost-actor", daemon=True)
        self.actor_id = order.subject
        self._here = here
        self._core = here.core
        self._subscribe = functools.partial(here.core.subscribe, self.actor_id)
        self._unanswered: Delivery | None = order
        self._instance: Any = None
        self._is_async = False
        self._supervising = False

    def run(self) -> None:
        running_actor.set(self.actor_id)
        assert self._unanswered is not None
        try:
            self.name, extent, cls, args, kwargs = pickle.loads(self._unanswered.body)
            message_rank.set((self._unanswered.index, extent))
            self._is_async = is_async(cls)
            construct = functools.partial(cls, *args, **kwargs)
            if self._is_async:
                asyncio.run(self._live_async(construct))
            else:
                while_blocked(self._supervise_while_blocked)
                self._construct(construct)
                run_to_end(self._handle_letters())
        except _Ended:
            self._fail("it ended while it was waiting")
        except BaseException as error:
            self._fail(format_traceback(error))

    def _construct(self, construct: Callable[[], Any]) -> None:
        self._instance = construct()
        self._answer(Outcome.RETURNED, b"")

    async def _live_async(self, construct: Callable[[], Any]) -> None:
        self._construct(construct)
        tasks = [
            asyncio.ensure_future(self._handle_letters()),
            asyncio.ensure_future(self._handle_failures()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        done.pop().result()

    async def _next(self, take: Callable[[int], T | None]) -> T:
        def poll() -> T | None:
            if self._core.has_ended(self.actor_id):
                raise _Ended
            return take(self.actor_id)

        if self._is_async:
            return await suspend(poll, self._subscribe)
        taken = block(poll, self._subscribe, math.inf)
        assert taken is not None
        return taken

    async def _handle_letters(self) -> None:
        while True:
            letter = self._unanswered = await self._next(self._core.take)
            if letter.kind is LetterKind.STOP:
                self._core.end_actor(self.actor_id, letter.body.decode(), False)
                self._answer(Outcome.RETURNED, b"")
                return
            await self._call_endpoint(letter)
            del letter  # An idle actor holds on to nothing.
            if self._is_async:
                await asyncio.sleep(0)  # A full mailbox must not starve the actor's other tasks.

    async def _call_endpoint(self, letter: Delivery) -> None:
        try:
            method, extent, args, kwargs = pickle.loads(letter.body)
            message_rank.set((letter.index, extent))
            result = getattr(self._instance, method)(*args, **kwargs)
            if self._is_async:
                result = await result
            self._answer(Outcome.RETURNED, dumps(result) if letter.wants_reply else b"")
        except Exception as error:
            if not letter.wants_reply:
                raise
            self._answer(Outcome.RAISED, pack_exception(error))

    async def _handle_failures(self) -> None:
        while True:
            await self._supervise(await self._next(self._core.take_failure))

    def _supervise_while_blocked(self) -> None:
        if self._core.has_ended(self.actor_id):
            raise _Ended
        if self._supervising or self._instance is None:
            return
        self._supervising = True
        try:
            while (failure := self._core.take_failure(self.actor_id)) is not None:
                run_to_end(self._supervise(failure))
        finally:
            self._supervising = False

    async def _supervise(self, reported: _core.Failure) -> None:
        if self._here.ending:  # The whole job is being taken down, which is nobody's failure.
            raise _Ended
        failure = MeshFailure._from_core(reported)
        cause = f"it did not handle the failure of a mesh that it owns.\n{failure.report()}"
        try:
            handled = getattr(self._instance, "__supervise__", lambda failure: False)(failure)
            if inspect.iscoroutine(handled):
                handled = await handled if self._is_async else complete(handled)
            if handled:
                return
        except Exception as error:
            cause += f"\nIts __supervise__ raised:\n{format_traceback(error)}"
        self._fail(cause)
        raise _Ended

    def _answer(self, outcome: Outcome, body: bytes) -> None:
        if self._unanswered is not None:
            self._core.reply(self._unanswered, outcome, body)
            self._unanswered = None

    def _fail(self, cause: str) -> None:
        self._core.end_actor(self.actor_id, cause, True)
        self._answer(Outcome.FAILED, cause.encode())
