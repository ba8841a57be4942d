"""Calls SkyPilot's SDK, which runs in a process of its own.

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

from roost.job._errors import JobError

HOW_TO_INSTALL = "pip install 'skypilot>=0.14', or put the `sky` of another environment on the PATH"

_SCRIPT = Path(__file__).with_name("_sdk_process.py")
_ANSWER_SECONDS = 180
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def sky_python() -> str:
    """Returns the Python of the `sky` on the PATH, so that both talk to one server."""
    if (command := shutil.which("sky")) is not None:
        beside = Path(command).resolve().with_name("python")
        if beside.exists():
            return str(beside)
    if importlib.util.find_spec("sky") is None:
        raise JobError(f"SkyPilot is missing; {HOW_TO_INSTALL}")
    return sys.executable


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text).strip()


class _SdkProcess:
    def __init__(self) -> None:
        python = sky_python()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, str(_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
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
            self._stderr.seek(0)
            tail = without_colours(self._stderr.read()[-1000:].decode(errors="replace"))
            raise JobError(f"SkyPilot cannot be run; {HOW_TO_INSTALL}. {tail}".strip())
        return dict(json.loads(line))

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._stderr.close()


_lock = threading.Lock()
_sdk: _SdkProcess | None = None


def call_sdk(method: str, *arguments: object, seconds: float = _ANSWER_SECONDS) -> Any:
    """Calls a method of `Clusters` in the SDK's process.

    Raises JobError with SkyPilot's own words, or ConnectionError if asking again may help.
    """
    global _sdk
    with _lock:
        if _sdk is not None and _sdk.process.poll() is not None:
            stop_sdk()
        _sdk = _sdk or _SdkProcess()
        try:
            answer = _sdk.call([method, *arguments], seconds)
        except BaseException:
            stop_sdk()  # Or the next call would get this one's answer.
            raise
    if "error" in answer:
        kind = ConnectionError if answer["is_transient"] else JobError
        raise kind(f"SkyPilot: {without_colours(answer['error'])}")
    return answer["value"]


@atexit.register
def stop_sdk() -> None:
    global _sdk
    sdk, _sdk = _sdk, None
    if sdk is not None:
        sdk.close()
