"""Asks SkyPilot, in a process of its own.

Its SDK takes seconds to import, waits without a bound, and wants other versions of some packages
than transformers does. This way it can be killed, and installed apart from Roost.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import re
import select
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from roost.job._hosts import JobError

HOW_TO_INSTALL = "pip install 'skypilot>=0.14', or put the `sky` of another environment on the PATH"

_BRIDGE = Path(__file__).with_name("_skypilot_bridge.py")
_ANSWER_SECONDS = 180
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def sky_python() -> str:
    """That of the `sky` which the user's shell would run, so that both talk to one server."""
    if (command := shutil.which("sky")) is not None:
        beside = Path(command).resolve().with_name("python")
        if beside.exists():
            return str(beside)
    if importlib.util.find_spec("sky") is None:
        raise JobError(f"SkyPilot is missing; {HOW_TO_INSTALL}")
    return sys.executable


def plain(text: str) -> str:
    return _COLOURS.sub("", text).strip()


class _Bridge:
    def __init__(self) -> None:
        python = sky_python()
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, str(_BRIDGE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._chatter,
            cwd="/",
            start_new_session=True,
        )

    def call(self, call: list[object], seconds: float) -> dict[str, Any]:
        calls, answers = self.process.stdin, self.process.stdout
        assert calls is not None
        assert answers is not None
        with contextlib.suppress(BrokenPipeError):
            calls.write(json.dumps(call).encode() + b"\n")
            calls.flush()
        if not select.select([answers], [], [], seconds)[0]:
            raise ConnectionError(f"SkyPilot has not answered for {seconds:g} s")
        if not (line := answers.readline()):
            self._chatter.seek(0)
            last_words = plain(self._chatter.read()[-1000:].decode(errors="replace"))
            raise JobError(f"SkyPilot cannot be run; {HOW_TO_INSTALL}. {last_words}".strip())
        return dict(json.loads(line))

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._chatter.close()


_lock = threading.Lock()
_bridge: _Bridge | None = None


def ask(method: str, *arguments: object, seconds: float = _ANSWER_SECONDS) -> Any:
    """Calls a method of the bridge's `Clusters`.

    Raises JobError with SkyPilot's own words, or ConnectionError if asking again may help.
    """
    global _bridge
    with _lock:
        if _bridge is not None and _bridge.process.poll() is not None:
            hang_up()
        _bridge = _bridge or _Bridge()
        try:
            answer = _bridge.call([method, *arguments], seconds)
        except BaseException:
            hang_up()  # Or the next call would get this one's answer.
            raise
    if "error" in answer:
        kind = ConnectionError if answer["may_pass"] else JobError
        raise kind(f"SkyPilot: {plain(answer['error'])}")
    return answer["value"]


@atexit.register
def hang_up() -> None:
    global _bridge
    bridge, _bridge = _bridge, None
    if bridge is not None:
        bridge.close()
