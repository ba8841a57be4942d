"""Serves a process's own mailbox: starts its actors, ends it, and roots its supervision tree."""

from __future__ import annotations

import atexit
import importlib
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from roost import _core, config
from roost._common.printable import printable
from roost._core import PROC_MAILBOX, ROOT_ACTOR, Delivery, Ending, Fate, LetterKind, Outcome
from roost.actor._binding import apply_binding
from roost.actor._context import Instance
from roost.actor._controllers import note_failure
from roost.actor._dispatch import complete, start_actor
from roost.actor._errors import MeshFailure, UndeliverableMessage, format_traceback, pack_exception
from roost.actor._finalizers import flush_files
from roost.actor._future import Ends
from roost.actor._main_thread import on_main_thread, release_main_thread
from roost.actor._multiprocessing import teach_multiprocessing
from roost.actor._output import OutputPrinter
from roost.actor._pickling import pack, unpack
from roost.actor._proc_mesh import controller_mesh
from roost.actor._recipes import start_agent
from roost.actor._runtime import Process
from roost.actor._shutdown import exit_after_failure, shut_down
from roost.actor._waiting import block

# The main thread gets one interrupt, however many ranks fail at about the same time.
_QUIET_SECONDS = 5
_BRIEF_SECONDS = 0.1


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Gets the failures of meshes that no actor owns, on a background thread.

    Assign `roost.actor.unhandled_fault_hook` to replace it. If it returns, the failure is dropped.
    If it raises, the failure is printed and the main thread gets a KeyboardInterrupt.
    """
    sys.exit(1)


def become_controller() -> Process:
    agent = start_agent(_core.Token.generate())
    core = _core.start_controller(agent)
    here = Process(core, agent, OutputPrinter(core))
    here.controller = here.proc
    here.root = Instance(here, None, controller_mesh(here.controller), None)
    serve_in_background(here)
    atexit.register(shut_down, gracefully=True)
    return here


def serve_in_background(here: Process) -> None:
    teach_multiprocessing()
    threading.Thread(target=_ProcServer(here).serve, name="roost-proc", daemon=True).start()


class _ProcServer:
    def __init__(self, here: Process) -> None:
        self._here = here
        self._core = here.core
        self._actors: dict[int, int] = {}  # The mailbox of each.
        self._boot_failure: str | None = None
        self._last_interrupt = -math.inf
        # The hook has a thread of its own, so that it can wait for what this one serves.
        self._unhandled: queue.SimpleQueue[MeshFailure] | None = None

    def serve(self) -> None:
        """Returns when the proc is told to stop and its actors have."""
        doorbell = _core.Doorbell()
        self._core.subscribe(PROC_MAILBOX, doorbell)
        while True:
            if (alert := self._core.take_alert(ROOT_ACTOR)) is not None:
                assert not isinstance(alert, Ending)
                self._on_alert(alert)
            elif (order := self._core.take_letter(ROOT_ACTOR)) is None:
                # Not through the runtime: it would keep the sockets from the actors.
                doorbell.wait(math.inf)
            elif order.kind is LetterKind.BOOT:
                self._boot(order)
            elif order.kind is LetterKind.SPAWN:
                self._spawn(order)
            elif order.kind is LetterKind.TASK:
                self._run_task(order)
            elif self._here.agent is None:
                self._stop(bytes(order.take_body()).decode())
                return

    def _boot(self, order: Delivery) -> None:
        here = self._here
        try:
            plan, tasks = unpack(order.take_body())
            here.controller, mesh, settings, bindings, preload, bootstrap = plan
            here.root = Instance(here, None, mesh, None)
            config.configure(**settings)
            binding = bindings[self._core.rank % len(bindings)]
            apply_binding(binding)

            def prepare() -> None:
                apply_binding(binding)
                for module in preload:  # The template has tried; this shows why one failed.
                    importlib.import_module(module)
                if (function := unpack(bootstrap)) is not None:
                    complete(function())
                for ranks, task in tasks:
                    if self._core.rank in ranks:
                        task()

            on_main_thread(prepare)
            self._core.reply_to(order, pack(None))
        except BaseException as error:
            self._boot_failure = f"its proc's bootstrap raised:\n{format_traceback(error)}"
            self._reply_with(error, order, f"{order.name}.bootstrap")

    def _spawn(self, order: Delivery) -> None:
        actor = order.actor
        if self._boot_failure is not None:
            self._core.end_actor(actor, Ending(Fate.FAILED, self._boot_failure))
        elif self._core.lives(actor):
            self._actors[actor] = order.subject
            try:
                start_actor(self._here, order, lambda: self._forget(actor))
            except RuntimeError as error:
                self._core.end_actor(actor, Ending(Fate.FAILED, f"it got no thread: {error}"))

    def _forget(self, actor: int) -> None:
        self._actors.pop(actor, None)

    def _run_task(self, order: Delivery) -> None:
        try:
            self._core.reply_to(order, pack(unpack(order.take_body())()))
        except Exception as error:
            self._reply_with(error, order, f"{self._here.root.proc_mesh._name}.{order.name}")

    def _reply_with(self, error: BaseException, order: Delivery, name: str) -> None:
        self._core.reply(order.reply_address, Outcome.RAISED, pack_exception(error, name))

    def _stop(self, reason: str) -> None:
        here, grace = self._here, config._seconds("stop_actor_timeout")
        here.ending = True
        mailboxes = list(self._actors.values())
        calls = [self._core.stop_actors(here.proc.destination(each), reason) for each in mailboxes]
        block(Ends(here, calls))  # The host agent kills this process when its time is up.
        block(
            Ends(here, self._core.stop_owned(ROOT_ACTOR, Ending(Fate.STOPPED, reason), grace)),
            grace,
        )
        here.await_leaving(min(grace, _BRIEF_SECONDS))
        if here.leaving.intersection(threading.enumerate()):
            flush_files()  # A finalizer of an actor may be stuck.
            here.await_leaving(grace)
        release_main_thread()

    def _on_alert(self, alert: _core.Failure | _core.Bounce) -> None:
        if isinstance(alert, _core.Failure):
            failure = MeshFailure._from_core(alert)
            note_failure(alert.mesh, failure)
        else:
            lost = UndeliverableMessage(self._here.root.actor_id, alert.name, alert.cause)
            failure = MeshFailure("root", 0, str(lost), False)
            if self._here.agent is None and not self._here.ending:
                # It came from some thread of a proc, which its actors should not pay for.
                print(f"roost: {lost}", file=sys.stderr)
                return
        if self._here.ending:
            if not _follows_from_a_stop(failure) and not self._here.ended:
                self._print(f"Failure at exit. {failure.report()}")
                if self._here.agent is not None and _hook() is unhandled_fault_hook:
                    _core.fail_at_exit()
            return
        if self._unhandled is None:
            self._unhandled = queue.SimpleQueue()
            failures = iter(self._unhandled.get, None)
            threading.Thread(target=self._run_hooks, args=(failures,), daemon=True).start()
        self._unhandled.put(failure)

    def _run_hooks(self, failures: Iterator[MeshFailure]) -> None:
        for failure in failures:
            self._run_hook(failure)

    def _run_hook(self, failure: MeshFailure) -> None:
        try:
            _hook()(failure)
        except BaseException as error:
            if time.monotonic() - self._last_interrupt < _QUIET_SECONDS:
                return
            self._last_interrupt = time.monotonic()
            # Asked first, so that a notebook's cell that is run after the report is left alone.
            is_interruptible = callable(signal.getsignal(signal.SIGINT))
            self._print(f"Unhandled failure. {failure.report()}")
            if not isinstance(error, SystemExit):
                self._print(format_traceback(error))
            if threading.main_thread().is_alive():
                _interrupt_main_thread(self._here, is_interruptible)
            else:
                _core.fail_at_exit()

    def _print(self, text: str) -> None:
        if self._here.output is not None:
            self._here.output.flush()  # What the proc said last may explain it.
        print(printable(text), file=sys.stderr, flush=True)


def _hook() -> Any:
    return sys.modules["roost.actor"].unhandled_fault_hook


def _follows_from_a_stop(failure: MeshFailure) -> bool:
    """Meshes that stop together fail each other's last messages, which is no news."""
    last = failure.cause.rpartition("\n")[2]
    return last.startswith("it sent an undeliverable") or (
        "SupervisionError: " in last and "was stopped" in last
    )


def _interrupt_main_thread(here: Process, is_interruptible: bool) -> None:
    main = threading.main_thread().ident
    if main is not None and is_interruptible:
        signal.pthread_kill(main, signal.SIGINT)
    elif "ipykernel" not in sys.modules:  # A notebook ignores the signal between cells.
        exit_after_failure(here, 1)
