"""Runs an actor's Python code on a thread of its own.

The runtime's `Lifecycle` (src/actor/lifecycle.hpp) decides which phase comes next, which alert is
handled when, and why the actor ends. The drivers here do the work of each phase.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType
from typing import Any

from roost import _core
from roost._core import Delivery, Exit, ExitKind, NextPhase, Phase
from roost.actor._errors import MeshFailure, UndeliverableMessage, format_traceback
from roost.actor._main_thread import exit_now, exit_status_for
from roost.actor._meshes.context import Instance
from roost.actor._messaging.decorators import endpoints_of, is_async
from roost.actor._messaging.future import AllDone, Future
from roost.actor._messaging.port import DroppingPort, ResponsePort
from roost.actor._runtime import Process, running
from roost.actor._serialization.bodies import pack, unpack
from roost.actor._waiting import Pending, block, new_event_loop, suspend, this_thread
from roost.config import duration_of


class _ExitRequested(BaseException):
    """Unwinds an actor that must end."""


def complete(result: Any) -> Any:
    """Gives the result of a callback that may be async, on a thread without an event loop."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _run_to_end(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine that never suspends, without an event loop."""
    for _ in coroutine.__await__():
        raise AssertionError("the coroutine suspended")


def start_actor(here: Process, order: Delivery) -> None:
    def run() -> None:
        try:
            _driver_for(here, order).run()
        except BaseException as error:
            here.core.fail_actor(order.actor, format_traceback(error))

    try:
        threading.Thread(target=run, name=order.name, daemon=True).start()
    except RuntimeError as error:
        here.core.fail_actor(order.actor, f"it got no thread: {error}")


def _driver_for(here: Process, order: Delivery) -> _Driver:
    creator, cls, args, kwargs = unpack(order.take_body())
    assert isinstance(here.root, Instance)
    instance = Instance(here, order, here.root.proc_mesh, creator)
    running.set((instance, order))
    kind = _AsyncDriver if is_async(cls) else _SyncDriver
    return kind(instance, cls, functools.partial(cls, *args, **kwargs))


class _Driver:
    """What sync and async actors share. For a sync one these coroutines block, never suspend."""

    def __init__(self, instance: Instance, cls: type, constructor: Callable[[], Any]) -> None:
        self._instance = instance
        self._here = instance._here
        self._core = instance._here.core
        self._id = instance._id
        self._concurrent = {name for name, each in endpoints_of(cls).items() if each.concurrent}
        self._constructor = constructor
        self._actor: Any = None
        self._error: BaseException | None = None  # What the actor has failed with, if it raised.
        self._is_exiting = False
        self._core.subscribe(instance._mailbox, this_thread.doorbell)

    def run(self) -> None:
        raise NotImplementedError

    async def _serve(self) -> None:
        """Handles messages and alerts, until something is raised."""
        raise NotImplementedError

    async def _cancel_tasks(self) -> None:
        pass

    async def _result_of(self, result: Any) -> Any:
        raise NotImplementedError

    async def _wait_for(self, future: Future[Any], timeout: float) -> None:
        raise NotImplementedError

    async def _drive(self) -> None:
        step = await self._advance_after(self._construct())
        while step.phase is not Phase.ENDED:
            is_cleanup = step.phase is Phase.CLEANING_UP
            heading = "its __cleanup__ raised:\n" if is_cleanup else ""
            step = await self._advance_after(self._run_phase(step), heading)
        this_thread.while_waiting = None  # The actor's finalizers may still wait for futures.

    async def _advance_after(self, work: Awaitable[None], heading: str = "") -> NextPhase:
        timeouts = map(duration_of, ("stop_actor_timeout", "cleanup_timeout"))
        try:
            await work
        except BaseException as error:
            cause = heading + format_traceback(error)
            step = self._core.advance(self._id, cause, *timeouts)
            if step.exit.cause == cause:
                self._error = error
            return step
        return self._core.advance(self._id, None, *timeouts)

    async def _construct(self) -> None:
        try:
            self._actor = self._constructor()
        finally:
            del self._constructor  # Nothing must hold on to its arguments.

    async def _run_phase(self, step: NextPhase) -> None:
        if step.phase is Phase.RUNNING:
            await self._serve()
        elif step.phase is Phase.STOPPING_CHILDREN:
            self._instance._exclusive_message = None
            this_thread.while_waiting = None  # A cleanup that is late may still finish.
            await self._cancel_tasks()
            await self._wait_for(AllDone(self._here, step.children), step.timeout)
        elif step.phase is Phase.CLEANING_UP:
            if cleanup := getattr(self._actor, "__cleanup__", None):
                has_failed = step.exit.kind is ExitKind.FAILED
                error = self._error or RuntimeError(step.exit.cause) if has_failed else None
                await self._result_of(cleanup(error))
        else:
            if step.exit.kind is not ExitKind.STOPPED:
                # A successor must not find its memory taken by what tracebacks keep alive.
                self._actor = self._error = None
                gc.collect()
            self._here.exiting_threads.add(threading.current_thread())

    async def _handle(self, message: Delivery) -> None:
        running.set((self._instance, message))
        port, escapes, deferred = None, False, None
        try:
            args, kwargs, explicit_port, port = unpack(message.take_body())
            if kwargs is None:  # These are an extension's DeferredArguments.
                deferred = args
                await self._wait_for(ready := deferred.ready(), math.inf)
                args, kwargs = deferred.arguments(ready)
            method = getattr(self._actor, message.name)
            if explicit_port:
                escapes = True
                args = (port or _response_port(message), *args)
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await self._result_of(result)
            if self._here.forked:
                exit_now(0)
            if deferred is not None:
                deferred.keep(result)
            if explicit_port or self._instance._aborted:
                return
            if port is not None:
                port.send(result)
            elif message.wants_reply:
                self._core.reply_to(message, pack(result))
        except BaseException as error:
            if deferred is not None and deferred.fail(error):
                return
            if self._here.forked:  # The child of a fork must not speak for the actor.
                exit_now(exit_status_for(error))
            has_receiver = not escapes and (port is not None or message.wants_reply)
            if not has_receiver or self._is_fatal(error, message):
                raise
            if not self._instance._aborted:
                name = f"{self._instance.name}.{message.name}"
                (port or _response_port(message))._raise_remotely(error, name)
        finally:
            if deferred is not None:
                deferred.end()

    def _is_fatal(self, error: BaseException, message: Delivery) -> bool:
        if isinstance(error, asyncio.CancelledError):
            # A concurrent endpoint may await a task that somebody cancels.
            return self._is_exiting or message.name not in self._concurrent
        return not isinstance(error, Exception)

    async def _handle_alert(self, alert: Exit | _core.Failure | _core.Undeliverable) -> None:
        event: MeshFailure | UndeliverableMessage
        if isinstance(alert, Exit):
            raise _ExitRequested
        if isinstance(alert, _core.Failure):
            event, hook = MeshFailure._from_core(alert), "__supervise__"
        else:
            event = UndeliverableMessage(self._instance.actor_id, alert.name, alert.cause)
            hook = "_handle_undeliverable_message"
        try:
            handled = getattr(self._actor, hook, lambda event: False)(event)
            if inspect.isawaitable(handled):
                handled = await self._result_of(handled)
            is_handled, raised = bool(handled), ""
        except BaseException as error:
            is_handled, raised = False, f"Its {hook} raised:\n{format_traceback(error)}"
        self._core.finish_alert(self._id, alert, is_handled, raised)


def _response_port(message: Delivery) -> Any:
    return ResponsePort(message.reply_address) if message.wants_reply else DroppingPort()


class _SyncDriver(_Driver):
    def run(self) -> None:
        this_thread.while_waiting = self._handle_alerts
        _run_to_end(self._drive())

    async def _serve(self) -> None:
        wait_for_message, doorbell = self._core.wait_for_message, this_thread.doorbell
        while True:
            if (message := wait_for_message(self._id, doorbell)) is None:
                self._handle_alerts()
            else:
                self._instance._exclusive_message = message
                await self._handle(message)

    def _handle_alerts(self) -> None:
        while (alert := self._core.take_alert(self._id)) is not None:
            _run_to_end(self._handle_alert(alert))

    async def _result_of(self, result: Any) -> Any:
        return complete(result)

    async def _wait_for(self, future: Future[Any], timeout: float) -> None:
        block(future, timeout)


class _Next(Pending[Any]):
    """The next message or alert that comes through an actor's mailbox."""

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


class _AsyncDriver(_Driver):
    def run(self) -> None:
        this_thread.while_waiting = self._check_exit
        self._loop = loop = new_event_loop(self._core)
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_error: asyncio.Future[BaseException] = loop.create_future()
        asyncio.set_event_loop(loop)
        try:
            loop.run_until_complete(self._drive())
            loop.run_until_complete(_cancel(asyncio.all_tasks(loop)))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()

    async def _serve(self) -> None:
        self._start(self._handle_messages)
        self._start(self._handle_alerts)
        try:
            raise await self._first_error
        finally:
            del self._first_error  # Its traceback leads to the actor.

    async def _cancel_tasks(self) -> None:
        await _cancel(self._tasks)

    def _start(self, work: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Runs the work as a task. Whatever escapes it ends the actor."""

        async def guarded() -> None:
            try:
                await work(*args)
            except BaseException as error:
                if not self._is_exiting:
                    self._is_exiting = True
                    self._first_error.set_result(error)

        task = self._loop.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle_messages(self) -> None:
        messages = _Next(self._instance, self._take_message, lambda: True)
        while not self._is_exiting:
            message = await suspend(messages, may_deadlock=False)
            if message.name in self._concurrent:
                self._start(self._handle, message)
            else:
                self._instance._exclusive_message = message
                await self._handle(message)
            self._instance._exclusive_message = None
            # A concurrent endpoint starts in its turn, and a full mailbox starves no other task.
            await asyncio.sleep(0)

    def _take_message(self) -> Delivery | None:
        if (message := self._core.take_message(self._id)) is None:
            self._check_exit()  # The task for alerts may be busy.
        return message

    async def _handle_alerts(self) -> None:
        take = functools.partial(self._core.take_alert, self._id)
        alerts = _Next(self._instance, take, functools.partial(self._core.has_alert, self._id))
        while not self._is_exiting:
            await self._handle_alert(await suspend(alerts, may_deadlock=False))

    def _check_exit(self) -> None:
        if self._core.must_exit(self._id):
            raise _ExitRequested

    async def _result_of(self, result: Any) -> Any:
        return await result

    async def _wait_for(self, future: Future[Any], timeout: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(future, timeout if timeout < math.inf else None)


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=duration_of("cleanup_timeout"))
