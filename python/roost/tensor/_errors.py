"""How an error on a worker travels with the tensors that it has spoiled."""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
import types
from typing import Any, NamedTuple

from roost._core import RoostError
from roost.actor._errors import format_traceback
from roost.actor._pickling import dumps, unpack

Site = tuple[str, int, str]
"""The file, line and function that issued an operation."""

_LIBRARIES = ("torch.", "roost.", "contextlib.", "functools.", "copy.")
_MOST_SITES = 1 << 16
_is_library: dict[str, bool] = {}
_sites: dict[tuple[int, int], tuple[Site, types.CodeType]] = {}


class RemoteException(RoostError):
    """An operation failed on a worker, and what was fetched depends on it."""

    exception: BaseException
    """What the worker raised."""


def calling_site() -> Site:
    """The innermost line that is neither torch's nor Roost's."""
    frame = sys._getframe(2)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if (skips := _is_library.get(file)) is None:
            skips = _is_library[file] = f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)
        if not skips:
            break
        frame = frame.f_back
    code = frame.f_code
    # One object for each, which a batch then carries once.
    if (known := _sites.get(key := (id(code), frame.f_lasti))) is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        known = _sites[key] = (code.co_filename, frame.f_lineno, code.co_name), code
    return known[0]


def describe_site(site: Site) -> str:
    file, line, function = site
    source = linecache.getline(file, line).strip()
    return f'  File "{file}", line {line}, in {function}' + (f"\n    {source}" if source else "")


class Failure(NamedTuple):
    """Stands in for each value that could not be computed."""

    site: Site | None
    operation: str
    place: str
    traceback: str
    summary: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException, site: Site | None, operation: str, place: str) -> Failure:
        if isinstance(error, Spoiled):
            return error.failure
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(site, operation, place, format_traceback(error), summary, pickled)

    def describe(self) -> str:
        issued = (
            f"It was issued by the controller at:\n{describe_site(self.site)}\n"
            if self.site
            else ""
        )
        return f"{self.operation} failed on {self.place}.\n{issued}On the worker:\n{self.traceback}"

    def as_exception(self) -> RemoteException:
        error = RemoteException(self.describe())
        try:
            error.exception = unpack(self.pickled)
        except Exception:
            error.exception = RuntimeError(self.summary)
        return error


class Spoiled(Exception):
    """On a worker: an input has failed earlier."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def checked(answer: Any) -> Any:
    """On the controller."""
    if type(answer) is Failure:
        raise answer.as_exception()
    return answer
