"""A proc's main thread. It runs the code that needs to be there, and ends the process."""

from __future__ import annotations

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from roost.actor._finalizers import finalize, flush_files

_Outcome = queue.SimpleQueue[BaseException | None]
_tasks: queue.SimpleQueue[tuple[Callable[[], object], _Outcome] | None] = queue.SimpleQueue()


def on_main_thread(task: Callable[[], object]) -> None:
    """Runs the task on the main thread, where alone code can install signal handlers.

    It blocks, and raises what the task raises.
    """
    outcome = _Outcome()
    _tasks.put((task, outcome))
    if (error := outcome.get()) is not None:
        raise error


def release_main_thread() -> None:
    _tasks.put(None)


def serve_until_released() -> None:
    pid = os.getpid()
    while (entry := _tasks.get()) is not None:
        task, outcome = entry
        try:
            task()
        except BaseException as error:
            if os.getpid() != pid:  # The task has forked, and nobody waits for it here.
                raise
            outcome.put(error)
        else:
            if os.getpid() != pid:
                return
            outcome.put(None)


def finalize_process() -> None:
    """Awaits threads, and runs `atexit` functions and finalizers. It may be called again."""
    flush_files()  # One of those may be stuck, and the process then be killed.
    threading._shutdown()  # type: ignore[attr-defined]
    finalize()


def exit_status_for(error: BaseException) -> int:
    """Does what Python does with an exception that nothing has caught, and gives the status."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    traceback.print_exception(error)
    return 1


def exit_now(status: int) -> NoReturn:
    """Ends the process without tearing the interpreter down, which is slow once torch is in."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
