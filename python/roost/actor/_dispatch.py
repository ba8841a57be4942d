"""Runs one actor on its own thread: its constructor, its letters, its alerts and its end."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import gc
import inspect
import math
import threading
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from roost import _core
from roost._core import Delivery, Ending, Fate
from roost.actor._context import Instance, running
from roost.actor._errors import MeshFailure, UndeliverableMessage, format_traceback
from roost.actor._future import Ends, Future
from roost.actor._main_thread import exit_now, exit_status_for
from roost.actor._methods import endpoints_of, is_async
from roost.actor._pickling import pack, unpack
from roost.actor._port import DroppingPort, ResponsePort
from roost.actor._runtime import Process
from roost.actor._waiting import Pending, block, new_event_loop, suspend, this_thread
from roost.config import _seconds

Alert = _core.Failure | _core.Bounce


class _Ended(BaseException):
    """Unwinds an actor that must end while it is waiting."""


def complete(result: Any) -> Any:
    """For callbacks that may be async, on a thread without an event loop."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _run_to_end(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine that never suspends, without an event loop."""
    for _ in coroutine.__await__():
        raise AssertionError("the coroutine suspended")


def start_actor(here: Process, order: Delivery, on_end: Callable[[], None]) -> None:
    def run() -> None:
        try:
            creator, cls, args, kwargs = unpack(order.take_body())
            instance = Instance(here, order, here.root.proc_mesh, creator)
            running.set((instance, order))
            life = (_AsyncLife if is_async(cls) else _SyncLife)(instance, order, cls)
            constructor: list[Callable[[], Any]] = [functools.partial(cls, *args, **kwargs)]
            del args, kwargs
            life.live(constructor)
        except BaseException as error:
            here.core.end_actor(order.actor, Ending(Fate.FAILED, format_traceback(error)))
        finally:
            on_end()

    threading.Thread(target=run, name=order.name, daemon=True).start()


class _Life:
    """What sync and async actors share. For a sync one these coroutines block, never suspend."""

    def __init__(self, instance: Instance, order: Delivery, cls: type) -> None:
        self._instance = instance
        self._order = order
        self._here = instance._here
        self._core = instance._here.core
        self._id = instance._id
        self._concurrent = {name for name, each in endpoints_of(cls).items() if each.concurrent}
        self._actor: Any = None
        self._alerts: collections.deque[Alert] = collections.deque()
        self._ending: Ending | None = None
        self._error: BaseException | None = None
        self._core.subscribe(instance._mailbox, this_thread.doorbell)

    def live(self, constructor: list[Callable[[], Any]]) -> None:
        """The constructor is in a list, to be taken out: nothing must hold on to its arguments."""
        raise NotImplementedError

    async def _result_of(self, result: Any) -> Any:
        raise NotImplementedError

    async def _wait_until(self, ends: Future[Any], timeout: float) -> None:
        raise NotImplementedError

    def _construct(self, constructor: list[Callable[[], Any]]) -> None:
        self._actor = constructor.pop()()
        if not self._instance._aborted:
            self._core.reply_to(self._order, pack(None))

    async def _handle(self, letter: Delivery) -> None:
        running.set((self._instance, letter))
        port, escapes, visit = None, False, None
        try:
            args, kwargs, explicit_port, port = unpack(letter.take_body())
            if kwargs is None:  # With distributed tensors, whose stream waits until it has ended.
                visit = args
                await self._wait_until(ready := visit.ready(), math.inf)
                args, kwargs = visit.arguments(ready)
            method = getattr(self._actor, letter.name)
            if explicit_port:
                escapes = True
                args = (port or self._response_port(letter), *args)
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await self._result_of(result)
            if self._here.forked:
                exit_now(0)
            if visit is not None:
                visit.keep(result)
            if explicit_port or self._instance._aborted:
                return
            if port is not None:
                port.send(result)
            elif letter.wants_reply:
                self._core.reply_to(letter, pack(result))
        except BaseException as error:
            if visit is not None and visit.fail(error):
                return
            if self._here.forked:  # The child of a fork must not speak for the actor.
                exit_now(exit_status_for(error))
            # Cancelling a task that a concurrent endpoint awaits is no grave fault.
            cancelled = isinstance(error, asyncio.CancelledError) and self._ending is None
            if not isinstance(error, Exception) and not (
                cancelled and letter.name in self._concurrent
            ):
                raise
            if escapes or (port is None and not letter.wants_reply):
                raise
            if not self._instance._aborted:
                name = f"{self._instance.name}.{letter.name}"
                (port or self._response_port(letter))._raise_remotely(error, name)
        finally:
            if visit is not None:
                visit.end()

    def _response_port(self, letter: Delivery) -> Any:
        return ResponsePort(letter.reply_address) if letter.wants_reply else DroppingPort()

    def _collect_alerts(self) -> bool:
        """True if there were any. Until they are collected, they hold the letters back."""
        found = False
        while (alert := self._core.take_alert(self._id)) is not None:
            if isinstance(alert, Ending):
                self._ending = self._ending or alert
                raise _Ended
            found = True
            # Once the whole proc or job is being taken down, nothing is anybody's failure.
            if not self._here.ending:
                self._alerts.append(alert)
        return found

    async def _attend(self, alert: Alert) -> None:
        event: MeshFailure | UndeliverableMessage
        if isinstance(alert, _core.Failure):
            event, hook = MeshFailure._from_core(alert), "__supervise__"
            cause = f"it did not handle the failure of a mesh that it owns.\n{event.report()}"
        else:
            event = UndeliverableMessage(self._instance.actor_id, alert.name, alert.cause)
            hook, cause = "_handle_undeliverable_message", str(event)
        try:
            handled = getattr(self._actor, hook, lambda event: False)(event)
            if inspect.isawaitable(handled):
                handled = await self._result_of(handled)
            if handled:
                return
        except Exception as error:
            cause += f"\nIts {hook} raised:\n{format_traceback(error)}"
        self._ending = self._ending or Ending(Fate.FAILED, cause)
        self._core.request_end(self._id, self._ending)
        raise _Ended

    def _fail(self, error: BaseException) -> None:
        if self._ending is None and not isinstance(error, _Ended):
            self._ending, self._error = Ending(Fate.FAILED, format_traceback(error)), error

    def _stop_owned(self) -> Coroutine[Any, Any, None]:
        assert self._ending is not None
        this_thread.meanwhile = self._instance._in_hand = None
        grace = _seconds("stop_actor_timeout")
        ends = Ends(self._here, self._core.stop_owned(self._id, self._ending, grace))
        return self._wait_until(ends, grace + 1)

    async def _clean_up_and_end(self) -> None:
        ending = self._ending
        assert ending is not None
        if (cleanup := getattr(self._actor, "__cleanup__", None)) and self._core.lives(self._id):
            failed = ending.fate is Fate.FAILED
            self._core.begin_cleanup(self._id, ending, _seconds("cleanup_timeout"))
            try:
                await self._result_of(
                    cleanup(self._error or RuntimeError(ending.cause) if failed else None)
                )
            except BaseException as error:
                before = f"{ending.cause}\nAfter that, " if failed else ""
                cause = f"{before}its __cleanup__ raised:\n{format_traceback(error)}"
                ending = Ending(Fate.FAILED, cause)
        if ending.fate is not Fate.STOPPED:
            # A successor must not find its memory taken by what tracebacks keep alive.
            self._actor = self._error = cleanup = None
            gc.collect()
        self._here.leaving.add(threading.current_thread())
        self._core.end_actor(self._id, ending)


class _SyncLife(_Life):
    _attending = False

    def live(self, constructor: list[Callable[[], Any]]) -> None:
        this_thread.meanwhile = self._meanwhile
        try:
            self._construct(constructor)
            _run_to_end(self._handle_letters())
        except BaseException as error:
            self._fail(error)
        _run_to_end(self._stop_owned())
        _run_to_end(self._clean_up_and_end())

    async def _handle_letters(self) -> None:
        wait_for_letter, doorbell = self._core.wait_for_letter, this_thread.doorbell
        self._meanwhile()  # The alerts that came while it was being constructed.
        while True:
            if (letter := wait_for_letter(self._id, doorbell)) is None:
                self._meanwhile()
            else:
                self._instance._in_hand = letter
                await self._handle(letter)

    def _meanwhile(self) -> None:
        self._collect_alerts()
        if self._attending or self._actor is None:
            return
        self._attending = True
        try:
            while self._alerts:
                _run_to_end(self._attend(self._alerts.popleft()))
        finally:
            self._attending = False

    async def _result_of(self, result: Any) -> Any:
        return complete(result)

    async def _wait_until(self, ends: Future[Any], timeout: float) -> None:
        block(ends, timeout)


class _Next(Pending[Any]):
    """The next of something that comes through an actor's mailbox."""

    def __init__(
        self, instance: Instance, take: Callable[[], Any], peek: Callable[[], bool]
    ) -> None:
        self._here = instance._here
        self._mailbox = instance._mailbox
        self._take = take
        self._peek = peek

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._here.core.subscribe(self._mailbox, doorbell)

    def _poll(self) -> Any:
        return self._take()

    def _may_be_ready(self) -> bool:
        return self._peek()


class _AsyncLife(_Life):
    def live(self, constructor: list[Callable[[], Any]]) -> None:
        this_thread.meanwhile = self._collect_alerts
        self._loop = loop = new_event_loop(self._core)
        self._tasks: set[asyncio.Task[None]] = set()
        self._over = asyncio.Event()
        asyncio.set_event_loop(loop)
        try:
            loop.run_until_complete(self._live(constructor))
            for task in (left := asyncio.all_tasks(loop)):
                task.cancel()
            if left:
                loop.run_until_complete(asyncio.wait(left, timeout=_seconds("cleanup_timeout")))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()

    async def _live(self, constructor: list[Callable[[], Any]]) -> None:
        try:
            self._construct(constructor)
        except BaseException as error:
            self._fail(error)
        else:
            self._start(self._handle_letters)
            self._start(self._handle_alerts)
            await self._over.wait()
        stopping = self._stop_owned()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_seconds("cleanup_timeout"))
        await stopping
        await self._clean_up_and_end()

    def _start(self, work: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Whatever escapes the work ends the actor."""

        async def guarded() -> None:
            try:
                await work(*args)
            except BaseException as error:
                self._fail(error)
                self._over.set()

        task = self._loop.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle_letters(self) -> None:
        letters = _Next(self._instance, self._take_letter, lambda: True)
        while not self._over.is_set():
            letter = await suspend(letters, may_deadlock=False)
            if letter.name in self._concurrent:
                self._start(self._handle, letter)
            else:
                self._instance._in_hand = letter
                await self._handle(letter)
            self._instance._in_hand = None
            # A concurrent endpoint starts in its turn, and a full mailbox starves no other task.
            await asyncio.sleep(0)

    def _take_letter(self) -> Delivery | None:
        while (letter := self._core.take_letter(self._id)) is None and self._collect_alerts():
            pass
        return letter

    async def _handle_alerts(self) -> None:
        alerts = _Next(self._instance, self._take_alert, self._has_alert)
        while True:
            await self._attend(await suspend(alerts, may_deadlock=False))

    def _take_alert(self) -> Alert | None:
        self._collect_alerts()
        return self._alerts.popleft() if self._alerts else None

    def _has_alert(self) -> bool:
        with contextlib.suppress(_Ended):
            self._collect_alerts()
        return bool(self._alerts or self._ending)

    async def _result_of(self, result: Any) -> Any:
        return await result

    async def _wait_until(self, ends: Future[Any], timeout: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(ends, timeout if timeout < math.inf else None)
