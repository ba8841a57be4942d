"""The program of a warm template, and so of every proc that is forked from it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import signal
import sys

from roost import _core
from roost.actor._main_thread import (
    exit_now,
    exit_status_for,
    finalize_process,
    serve_until_released,
)
from roost.actor._output import remember_host_streams
from roost.actor._runtime import Process, set_process
from roost.actor._serialization.by_value import script_attribute
from roost.actor._serving.proc_server import serve_in_background
from roost.actor._shutdown import exit_after_failure

_FLUSH_SECONDS = 10
_WITHOUT_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # A proc may be killed at any moment.
    # SLURM gives its notice to every process. The host agent passes it on as SIGTERM.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    vars(sys.modules["__main__"])["__getattr__"] = script_attribute
    gc.disable()
    _preload(sys.argv[1:])
    gc.freeze()  # Or each proc's first collection would copy the template's whole heap.
    gc.enable()

    remember_host_streams()
    core = _core.serve_as_template()
    if core is None:
        exit_now(0)
    _reseed_generators()
    here = Process(core)
    set_process(here)
    serve_in_background(here)
    try:
        serve_until_released()
        finalize_process()
        core.flush(_FLUSH_SECONDS)
    except BaseException as error:
        status = exit_status_for(error)
        if here.forked:
            exit_now(status)
        exit_after_failure(here, status)
    exit_now(0)


def _preload(modules: list[str]) -> None:
    # Imports ask torch whether there is a GPU. Unless it asks the management library, that starts
    # the driver, whose threads would make each proc start a fresh interpreter.
    is_ours = _WITHOUT_DRIVER not in os.environ
    os.environ.setdefault(_WITHOUT_DRIVER, "1")
    for module in modules:
        with contextlib.suppress(Exception):  # Each proc tries again, and reports the error.
            importlib.import_module(module)
    if is_ours:
        os.environ.pop(_WITHOUT_DRIVER, None)


def _reseed_generators() -> None:
    """Forks would draw the same numbers. Python's `random` sees to this itself."""
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        numpy_random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.seed()
