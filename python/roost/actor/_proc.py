"""Serves a process's own mailbox: starts its actors, ends it, and roots its supervision tree."""

from __future__ import annotations

import importlib
import math
import pickle
import signal
import sys
import threading

from roost import _core
from roost._core import PROC_MAILBOX, Delivery, LetterKind, Outcome
from roost.actor._context import message_rank
from roost.actor._dispatch import ActorThread, complete
from roost.actor._errors import MeshFailure, format_traceback, pack_exception
from roost.actor._main_thread import exit_now, on_main_thread, release_main_thread
from roost.actor._runtime import Process, shut_down
from roost.actor._waiting import block


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Gets the failures of meshes that no actor owns, on a background thread.

    Assign `roost.actor.unhandled_fault_hook` to replace it. If it returns, the failure is dropped.
    If it raises, the failure is printed and the main thread gets a KeyboardInterrupt.
    """
    sys.exit(1)


class ProcServer:
    def __init__(self, here: Process) -> None:
        self._here = here
        self._core = here.core
        self._actors: list[ActorThread] = []
        # Until the bootstrap has run. A third party's order can overtake the owner's first letter.
        self._held_back: list[Delivery] | None = [] if here.agent is None else None
        self._boot_failure: str | None = None
        self._has_interrupted = False  # One interrupt, however many ranks have failed.

    def serve(self) -> None:
        """Returns when the proc is told to stop and its actors have."""
        while True:
            event = block(self._poll, self._subscribe, math.inf)
            if isinstance(event, _core.Failure):
                self._on_unowned_failure(MeshFailure._from_core(event))
            elif event is None:
                continue
            elif event.kind is LetterKind.BOOT:
                self._boot(event)
            elif event.kind is LetterKind.SPAWN:
                self._spawn(event)
            else:
                self._stop_actors(event.body)
                return

    def _poll(self) -> Delivery | _core.Failure | None:
        return self._core.take_failure(self._here.root) or self._core.take(PROC_MAILBOX)

    def _subscribe(self, doorbell: _core.Doorbell) -> None:
        self._core.subscribe(PROC_MAILBOX, doorbell)
        self._core.subscribe(self._here.root, doorbell)

    def _boot(self, order: Delivery) -> None:
        try:
            on_main_thread(lambda: _bootstrap(order))
            self._core.reply(order, Outcome.RETURNED, b"")
        except BaseException as error:
            self._boot_failure = f"its proc's bootstrap raised:\n{format_traceback(error)}"
            self._core.reply(order, Outcome.RAISED, pack_exception(error))
        held_back, self._held_back = self._held_back or [], None
        for spawn in held_back:
            self._spawn(spawn)

    def _spawn(self, order: Delivery) -> None:
        if self._held_back is not None:
            self._held_back.append(order)
        elif self._boot_failure is not None:
            self._core.end_actor(order.subject, self._boot_failure, True)
            self._core.reply(order, Outcome.FAILED, self._boot_failure.encode())
        else:
            self._actors = [actor for actor in self._actors if actor.is_alive()]
            self._actors.append(ActorThread(self._here, order))
            self._actors[-1].start()

    def _stop_actors(self, reason: bytes) -> None:
        for actor in self._actors:
            here = self._here.procs.destination([self._core.rank], actor.actor_id)
            self._core.stop_actors(here, reason)
        for actor in self._actors:
            actor.join()  # The host agent kills this process when its time is up.

    def _on_unowned_failure(self, failure: MeshFailure) -> None:
        if self._here.ending or self._has_interrupted:
            return
        try:
            sys.modules["roost.actor"].unhandled_fault_hook(failure)
        except BaseException as error:
            self._has_interrupted = True
            print(f"Unhandled failure. {failure.report()}", file=sys.stderr, flush=True)
            if not isinstance(error, SystemExit):
                print(format_traceback(error), file=sys.stderr, flush=True)
            _interrupt_main_thread()


def _bootstrap(order: Delivery) -> None:
    extent, preload, bootstrap = pickle.loads(order.body)
    message_rank.set((order.index, extent))
    for module in preload:  # The template has tried; this shows why one failed.
        importlib.import_module(module)
    if bootstrap is not None:
        complete(bootstrap())


def _interrupt_main_thread() -> None:
    main = threading.main_thread().ident
    if main is not None and callable(signal.getsignal(signal.SIGINT)):
        signal.pthread_kill(main, signal.SIGINT)
    else:
        shut_down()
        exit_now(1)


def serve_in_background(here: Process) -> None:
    def serve() -> None:
        ProcServer(here).serve()
        release_main_thread()

    threading.Thread(target=serve, name="roost-proc", daemon=True).start()
