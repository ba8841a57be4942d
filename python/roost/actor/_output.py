"""What procs print: shown by the controller, unless a proc is told to keep it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading

from roost import _core
from roost._common.printable import printable
from roost.actor._runtime import process


class OutputPrinter:
    """Writes through `sys.stdout` and `sys.stderr`, which is where a notebook looks."""

    def __init__(self, core: _core.Runtime) -> None:
        self.reader = _core.OutputReader(core)
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="roost-output", daemon=True).start()

    def flush(self) -> None:
        self._print(everything=True)

    def _run(self) -> None:
        while True:
            self.reader.wait()
            self._print(everything=False)

    def _print(self, everything: bool) -> None:
        with self._lock:
            used = set()
            for is_error, line in self.reader.take(everything):
                stream = sys.stderr if is_error else sys.stdout
                used.add(stream)
                # A closed stream must not stop the reading, or the procs would block.
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    encoding = stream.encoding or "utf-8"
                    columns = line.decode(errors="backslashreplace").split("\t")
                    text = "\t".join(map(printable, columns)) + "\n"
                    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            for stream in used:
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()


# For standard output and error: the host agent's own, and a proc's pipes to the controller.
_host_streams: list[int] = []
_pipes: list[int] = []


def remember_host_streams() -> None:
    """In a template."""
    with contextlib.suppress(OSError):
        _host_streams[:] = [os.dup(1), os.dup(2)]


def set_logging(to_controller: bool, level: int) -> None:
    """In a proc."""
    logging.basicConfig()
    logging.getLogger().setLevel(level)
    if process().agent is not None or not _host_streams:
        return
    if not _pipes:
        _pipes[:] = [os.dup(1), os.dup(2)]
    sys.stdout.flush()
    for target, source in enumerate(_pipes if to_controller else _host_streams, start=1):
        os.dup2(source, target)


def set_window(mesh: int, seconds: float) -> None:
    """In the controller."""
    output = process().output
    assert output is not None
    output.reader.set_window(mesh, seconds)
