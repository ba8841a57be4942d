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
from typing import Any, cast

from roost import _core, config
from roost._common.printable import printable
from roost._common.stderr import warn
from roost._core import PROC_MAILBOX, ROOT_ACTOR, Delivery, Exit, ExitKind, MessageKind, Outcome
from roost.actor._errors import MeshFailure, UndeliverableMessage, format_traceback, pack_exception
from roost.actor._finalizers import flush_files
from roost.actor._main_thread import on_main_thread, release_main_thread
from roost.actor._meshes.binding import apply_binding
from roost.actor._meshes.bootstrap import start_agent
from roost.actor._meshes.context import Instance
from roost.actor._meshes.controllers import note_failure
from roost.actor._meshes.procs import controller_mesh
from roost.actor._messaging.future import AllDone
from roost.actor._output import OutputPrinter
from roost.actor._runtime import Process
from roost.actor._serialization.bodies import pack, unpack
from roost.actor._serialization.multiprocessing import install_reducer
from roost.actor._serving.actor_thread import complete, start_actor
from roost.actor._shutdown import exit_after_failure, shut_down
from roost.actor._waiting import block
from roost.config import duration_of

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
    install_reducer()
    threading.Thread(target=_ProcServer(here).serve, name="roost-proc", daemon=True).start()


class _ProcServer:
    def __init__(self, here: Process) -> None:
        self._here = here
        self._core = here.core
        self._last_interrupt = -math.inf
        # The hook has a thread of its own, so that it can wait for what this one serves.
        self._unhandled: queue.SimpleQueue[MeshFailure] | None = None

    def serve(self) -> None:
        """Returns when the proc is told to stop and its actors have."""
        doorbell = _core.Doorbell()
        self._core.subscribe(PROC_MAILBOX, doorbell)
        while True:
            if (alert := self._core.take_alert(ROOT_ACTOR)) is not None:
                assert not isinstance(alert, Exit)
                self._on_alert(alert)
            elif (order := self._core.take_message(ROOT_ACTOR)) is None:
                # Waiting in the runtime would keep its sockets from the actors' threads.
                doorbell.wait(math.inf)
            elif order.kind is MessageKind.BOOT:
                self._boot(order)
            elif order.kind is MessageKind.SPAWN:
                start_actor(self._here, order)
            elif order.kind is MessageKind.TASK:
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
            here.procs_per_host = mesh._procs.per_host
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
            self._core.fail_boot(f"its proc's bootstrap raised:\n{format_traceback(error)}")
            self._reply_with(error, order, f"{order.name}.bootstrap")

    def _run_task(self, order: Delivery) -> None:
        try:
            self._core.reply_to(order, pack(unpack(order.take_body())()))
        except Exception as error:
            mesh = cast(Instance, self._here.root).proc_mesh
            self._reply_with(error, order, f"{mesh._name}.{order.name}")

    def _reply_with(self, error: BaseException, order: Delivery, name: str) -> None:
        self._core.reply(order.reply_address, Outcome.RAISED, pack_exception(error, name))

    def _stop(self, reason: str) -> None:
        here, grace = self._here, duration_of("stop_actor_timeout")
        # The host agent kills this process when its time is up.
        block(AllDone(here, self._core.stop_local_actors(reason)))
        block(AllDone(here, self._core.stop_root_children(ExitKind.STOPPED, grace)), grace)
        here.join_exiting_threads(min(grace, _BRIEF_SECONDS))
        if here.exiting_threads.intersection(threading.enumerate()):
            flush_files()  # A finalizer of an actor may be stuck.
            here.join_exiting_threads(grace)
        release_main_thread()

    def _on_alert(self, alert: _core.Failure | _core.Undeliverable) -> None:
        if isinstance(alert, _core.Failure):
            failure = MeshFailure._from_core(alert)
            note_failure(alert.mesh, failure)
        else:
            lost = UndeliverableMessage(self._here.root.actor_id, alert.name, alert.cause)
            failure = MeshFailure("root", 0, str(lost), False)
            if self._here.agent is None and not self._core.is_shutting_down:
                # It came from some thread of a proc, which its actors should not pay for.
                warn(str(lost))
                return
        if self._core.is_shutting_down:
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
            # Ask first, so that a notebook's cell that is run after the report is left alone.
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
    """Meshes that stop together fail each other's last messages, which is not worth a report."""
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
