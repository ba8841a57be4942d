"""Ends a controller's job."""

from __future__ import annotations

import sys
import threading

from roost import _core
from roost.actor._future import Ends, Future, in_background
from roost.actor._runtime import process, started_process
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
                grace = _seconds("process_exit_timeout")
                # After an uncaught exception or Ctrl-C, nobody wants the queued messages handled.
                fate = _core.Fate.FAILED if _has_crashed() else _core.Fate.STOPPED
                ending = _core.Ending(fate, "the controller is ending")
                block(
                    Ends(here, here.core.stop_owned(_core.ROOT_ACTOR, ending, grace)), grace + 0.5
                )
        except KeyboardInterrupt:
            pass
        finally:
            here.ended = True
            for agent in (here.agent, *here.workers):
                agent.stop()
            here.output.flush()


def _has_crashed() -> bool:
    return hasattr(sys, "last_value") and not threading.main_thread().is_alive()


def shutdown_context() -> Future[None]:
    """Does now what a controller does at exit. It cannot use Roost afterwards."""
    if process().agent is None:
        raise RuntimeError("only the controller can shut the job down")
    return in_background(lambda: shut_down(gracefully=True))
