"""Ends a controller's job."""

from __future__ import annotations

import sys
import threading
import time
from typing import NoReturn

from roost import _core
from roost.actor._finalizers import finalize, flush_files
from roost.actor._future import Ends, Future, in_background
from roost.actor._main_thread import exit_now
from roost.actor._proc_mesh import on_controller
from roost.actor._runtime import Process, process, started_process
from roost.actor._waiting import block
from roost.config import _seconds

_lock = threading.Lock()


def shut_down(gracefully: bool = False) -> None:
    """In a controller: returns once every process of the job on this host has ended.

    Gracefully, the actors first finish their messages and clean up. An interrupt cuts that short.
    """
    here = started_process()
    if here is None or here.agent is None or here.output is None:
        return
    with _lock:
        if here.ended:
            return
        here.ending = True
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
    grace = _seconds("process_exit_timeout")
    # After an uncaught exception or Ctrl-C, nobody wants the queued messages handled.
    fate = _core.Fate.FAILED if has_crashed() else _core.Fate.STOPPED
    calls = here.core.stop_owned(_core.ROOT_ACTOR, _core.Ending(fate, "the controller ends"), grace)
    started = time.monotonic()
    block(Ends(here, calls), grace + 0.5)
    if time.monotonic() - started >= grace > 0:
        message = f"roost: killed actors that were busy past process_exit_timeout ({grace:g} s)"
        print(message, file=sys.stderr)
    here.await_leaving(started + grace - time.monotonic())
    # The thread that reports failures takes this only once it has none left.
    block(on_controller(int), 1)


def has_crashed() -> bool:
    if (here := started_process()) is not None and here.failed:
        return True
    return hasattr(sys, "last_value") and not threading.main_thread().is_alive()


def exit_after_failure(here: Process, status: int) -> NoReturn:
    """On any thread. Neither the main thread nor a finalizer that is stuck holds it up for long."""

    def wind_down() -> None:
        flush_files()
        # One of the `atexit` functions stops the actors. The main thread may run on.
        finalize(closes_archives=True)

    here.failed = True
    _core.fail_at_exit()  # The main thread may end meanwhile. It then waits for this one.
    try:
        (thread := threading.Thread(target=wind_down, daemon=False)).start()
        thread.join(_seconds("process_exit_timeout") + _seconds("stop_actor_timeout"))
        shut_down()
    finally:
        exit_now(status)


def shutdown_context() -> Future[None]:
    """Does now what a controller does at exit. It cannot use Roost afterwards."""
    if process().agent is None:
        raise RuntimeError("only the controller can shut the job down")
    return in_background(lambda: shut_down(gracefully=True))
