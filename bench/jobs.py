"""Starts the processes of a benchmark, and reads what they log."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def wait_for(find: Callable[[], T | None], patience: float = 180) -> T:
    deadline = time.monotonic() + patience
    while (found := find()) is None or found is False:
        if time.monotonic() > deadline:
            raise TimeoutError("the job makes no progress")
        time.sleep(0.1)  # The times come from the jobs' own logs, so this adds nothing to them.
    return found


def whole_lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1] if path.exists() else []


def read_events(folder: Path, name: str) -> list[dict[str, Any]]:
    return [e for e in map(json.loads, whole_lines(folder / "events.jsonl")) if e["event"] == name]


@contextlib.contextmanager
def running(
    *arguments: object, program: object = sys.executable, **variables: object
) -> Iterator[subprocess.Popen[bytes]]:
    output = sys.stderr if os.environ.get("BENCH_VERBOSE") else subprocess.DEVNULL
    process = subprocess.Popen(
        [str(program), *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"} | {k: str(v) for k, v in variables.items()},
        stdout=output,
        stderr=output,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
