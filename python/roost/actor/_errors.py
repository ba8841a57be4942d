"""How failures reach callers and owners."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from dataclasses import dataclass

from roost import _core
from roost.actor._pickling import dumps


class ActorError(Exception):
    """An endpoint raised `exception`. The actor lives on."""

    def __init__(self, exception: BaseException, message: str) -> None:
        super().__init__(exception, message)
        self.exception = exception

    def __str__(self) -> str:
        return str(self.args[1])


class SupervisionError(_core.RoostError):
    """The actor that was called has failed or was stopped."""

    def __init__(self, message: str, endpoint: str | None = None) -> None:
        super().__init__(message)
        self.endpoint = endpoint


@dataclass(frozen=True)
class MeshFailure:
    """One rank of a mesh has failed. Its owner's `__supervise__` gets this."""

    mesh_name: str
    rank: int
    """The position in the mesh as it was spawned."""
    cause: str
    """How the process ended, or the actor's traceback."""
    proc_died: bool

    @classmethod
    def _from_core(cls, failure: _core.Failure) -> MeshFailure:
        return cls(failure.mesh_name, failure.index, failure.cause, failure.proc_died)

    def report(self) -> str:
        return f"Rank {self.rank} of the mesh {self.mesh_name!r} has failed: {self.cause}"

    def __str__(self) -> str:
        return f"MeshFailure: {self.report()}"


def format_traceback(error: BaseException) -> str:
    """The traceback without Roost's own frames at its top, as text that can be encoded."""
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        module = frames.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(("roost.actor.", "roost._launch.", "runpy")):
            break
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text.encode(errors="backslashreplace").decode()


def pack_exception(error: BaseException) -> bytes:
    # Pickled apart, so that the traceback arrives even if the exception cannot.
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = dumps(error)
    return pickle.dumps((pickled, repr(error), format_traceback(error)))


def unpack_exception(body: bytes, call_name: str) -> ActorError:
    pickled, summary, remote_traceback = pickle.loads(body)
    try:
        original = pickle.loads(pickled)
    except Exception:
        original = RuntimeError(summary)
    return ActorError(original, f"Actor call {call_name} failed.\n{remote_traceback}")
