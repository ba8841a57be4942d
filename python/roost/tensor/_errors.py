"""How an error on a worker travels with the tensors that depend on it."""

from __future__ import annotations

import linecache
import sys
import types
from typing import Any, NamedTuple

from roost._core import RoostError
from roost.actor._errors import PickledError

CallSite = tuple[str, int, str]
"""The file, line and function that issued an operation."""

_LIBRARIES = ("torch.", "roost.", "contextlib.", "functools.", "copy.")
_MAX_CALL_SITES = 1 << 16
_is_library: dict[str, bool] = {}
_call_sites: dict[tuple[int, int], tuple[CallSite, types.CodeType]] = {}


class RemoteException(RoostError):
    """An operation failed on a worker, and what was fetched depends on it."""

    exception: BaseException
    """What the worker raised."""


def find_call_site() -> CallSite:
    """Gives the innermost line on the stack that is neither torch's nor Roost's."""
    frame = sys._getframe(2)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if (skips := _is_library.get(file)) is None:
            skips = _is_library[file] = f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)
        if not skips:
            break
        frame = frame.f_back
    code = frame.f_code
    # There is one object for each call site, so that a batch carries it only once.
    if (known := _call_sites.get(key := (id(code), frame.f_lasti))) is None:
        if len(_call_sites) >= _MAX_CALL_SITES:
            _call_sites.clear()
        known = _call_sites[key] = (code.co_filename, frame.f_lineno, code.co_name), code
    return known[0]


def describe_call_site(call_site: CallSite) -> str:
    file, line, function = call_site
    source = linecache.getline(file, line).strip()
    return f'  File "{file}", line {line}, in {function}' + (f"\n    {source}" if source else "")


class Failure(NamedTuple):
    """Stands in for each value that could not be computed."""

    call_site: CallSite | None
    operation: str
    worker: str
    error: PickledError

    @classmethod
    def of(
        cls, error: BaseException, call_site: CallSite | None, operation: str, worker: str
    ) -> Failure:
        if isinstance(error, InputFailed):
            return error.failure
        return cls(call_site, operation, worker, PickledError.of(error))

    def describe(self) -> str:
        lines = [f"{self.operation} failed on {self.worker}."]
        if self.call_site:
            lines += ["It was issued by the controller at:", describe_call_site(self.call_site)]
        return "\n".join([*lines, "On the worker:", self.error.traceback])

    def as_exception(self) -> RemoteException:
        error = RemoteException(self.describe())
        error.exception = self.error.load()
        return error


class InputFailed(Exception):
    """Is raised on a worker when an input of a command has failed earlier."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def checked(answer: Any) -> Any:
    """Gives a worker's answer to the controller, or raises if it is a Failure."""
    if type(answer) is Failure:
        raise answer.as_exception()
    return answer
