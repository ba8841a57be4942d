"""Ends a controller's job."""

from __future__ import annotations

import sys
import threading
import time
from typing import NoReturn

from roost import _core
from roost._common.stderr import warn
from roost.actor._finalizers import finalize, flush_files
from roost.actor._main_thread import exit_now
from roost.actor._meshes.procs import on_controller
from roost.actor._messaging.future import AllDone, Future, in_background
from roost.actor._runtime import Process, process, started_process
from roost.actor._waiting import block
from roost.config import duration_of

_lock = threading.Lock()


def shut_down(gracefully: bool = False) -> None:
    """Ends a controller's job, and returns once all its processes on this host have ended.

    Gracefully, the actors first finish their messages and clean up. An interrupt cuts that short.
    """
    here = started_process()
    if here is None or here.agent is None or here.output is None:
        return
    with _lock:
        if here.ended:
            return
        here.core.begin_shutdown()
        try:
            if gracefully:
                _stop_meshes(here)
        except KeyboardInterrupt:
            pass
        finally:
            here.ended = True
            for agent in (here.agent, *here.workers):
                agent.stop()
            here.output.flush()


def _stop_meshes(here: Process) -> None:
    grace = duration_of("process_exit_timeout")
    # After an uncaught exception or Ctrl-C, nobody wants the queued messages handled.
    kind = _core.ExitKind.FAILED if has_crashed() else _core.ExitKind.STOPPED
    calls = here.core.stop_root_children(kind, grace)
    started = time.monotonic()
    block(AllDone(here, calls), grace + 0.5)
    if time.monotonic() - started >= grace > 0:
        warn(f"killed actors that were busy past process_exit_timeout ({grace:g} s)")
    here.join_exiting_threads(started + grace - time.monotonic())
    # The thread that reports failures takes this only once it has none left.
    block(on_controller(int), 1)


def has_crashed() -> bool:
    if (here := started_process()) is not None and here.failed:
        return True
    return hasattr(sys, "last_value") and not threading.main_thread().is_alive()


def exit_after_failure(here: Process, status: int) -> NoReturn:
    """Ends the process, from any thread.

    Neither the main thread nor a finalizer that is stuck holds that up for long.
    """

    def finalize_all() -> None:
        flush_files()
        # One of the `atexit` functions stops the actors. The main thread may run on.
        finalize(closes_archives=True)

    here.failed = True
    _core.fail_at_exit()  # The main thread may end meanwhile. It then waits for this one.
    try:
        (thread := threading.Thread(target=finalize_all, daemon=False)).start()
        thread.join(duration_of("process_exit_timeout") + duration_of("stop_actor_timeout"))
        shut_down()
    finally:
        exit_now(status)


def shutdown_context() -> Future[None]:
    """Does now what a controller does at exit. It cannot use Roost afterwards."""
    if process().agent is None:
        raise RuntimeError("only the controller can shut the job down")
    return in_background(lambda: shut_down(gracefully=True))
