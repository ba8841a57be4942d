"""Shows what procs print in the controller, unless a proc is told to keep it on its host."""

from __future__ import annotations

import contextlib
import os
import sys
import threading

from roost import _core
from roost._common.printable import printable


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


# Each list has a descriptor for standard output and one for standard error.
_host_streams: list[int] = []
_pipes: list[int] = []


def remember_host_streams() -> None:
    """Is called in a template, whose standard streams are still those of the host agent."""
    with contextlib.suppress(OSError):
        _host_streams[:] = [os.dup(1), os.dup(2)]


def redirect_output(to_controller: bool) -> None:
    """Points a proc's standard streams at the controller, or else at those of its host."""
    if not _host_streams:
        return
    if not _pipes:
        _pipes[:] = [os.dup(1), os.dup(2)]
    sys.stdout.flush()
    for target, source in enumerate(_pipes if to_controller else _host_streams, start=1):
        os.dup2(source, target)
