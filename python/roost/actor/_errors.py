"""The errors by which failures reach callers and owners."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import NamedTuple

from roost import _core
from roost.actor._serialization.bodies import Body, dumps, unpack


class ActorError(Exception):
    """An endpoint raised an exception. The actor lives on."""

    def __init__(self, exception: BaseException, message: str) -> None:
        super().__init__(exception, message)
        self.exception = exception
        """What the endpoint raised."""

    def __str__(self) -> str:
        return str(self.args[1])


class SupervisionError(_core.RoostError):
    """The actor that was called has failed or was stopped."""

    def __init__(self, message: str, endpoint: str | None = None) -> None:
        super().__init__(message)
        self._cause = message  # Without the words on the call, where there are any.
        self._outcome = _core.Outcome.FAILED
        self.endpoint = endpoint
        """The endpoint that was called, as `mesh.method()`, or None if there was none."""


@dataclass(frozen=True)
class MeshFailure:
    """One rank of a mesh has failed. Its owner's `__supervise__` gets this."""

    mesh_name: str
    """The name that the mesh was spawned with."""
    rank: int
    """The position in the mesh as it was spawned."""
    cause: str
    """How the process ended, or the actor's traceback."""
    proc_died: bool
    """Whether the whole process died, and not only the actor."""

    @classmethod
    def _from_core(cls, failure: _core.Failure) -> MeshFailure:
        return cls(failure.mesh_name, failure.index, failure.cause, failure.proc_died)

    def report(self) -> str:
        """Describes the failure for people, with its mesh, rank and cause."""
        return f"Rank {self.rank} of the mesh {self.mesh_name!r} has failed: {self.cause}"

    def __str__(self) -> str:
        return f"MeshFailure: {self.report()}"


@dataclass(frozen=True)
class UndeliverableMessage:
    """A broadcast or a port's message that found nobody to take it."""

    _sender: str
    _name: str
    _cause: str

    def sender(self) -> str:
        """Gives the `actor_id` of the actor that sent it."""
        return self._sender

    def dest(self) -> str:
        """Gives the endpoint's name, or `port.send`."""
        return self._name

    def error_msg(self) -> str:
        """Says why it could not be delivered."""
        return self._cause

    def __str__(self) -> str:
        return f"it sent an undeliverable message to {self._name}: {self._cause}"


def format_traceback(error: BaseException) -> str:
    """Gives the traceback without Roost's own frames at its top, as text that can be encoded."""
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        module = frames.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(("roost.actor.", "roost.tensor.", "roost._launch.", "runpy")):
            break
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text.encode(errors="backslashreplace").decode()


class PickledError(NamedTuple):
    """An exception on its way to another process. Its texts arrive even if it cannot itself."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> PickledError:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, format_traceback(error))

    def load(self) -> BaseException:
        try:
            return unpack(self.pickled)  # type: ignore[no-any-return]
        except Exception:
            return RuntimeError(self.summary)


def pack_exception(error: BaseException, wrapped_as: str | None) -> bytes:
    """The receiver raises an ActorError for the call `wrapped_as`, or else the error itself."""
    return pickle.dumps((PickledError.of(error), wrapped_as))


def unpack_exception(body: Body) -> BaseException:
    sent: tuple[PickledError, str | None] = pickle.loads(body)
    error, wrapped_as = sent
    if wrapped_as is None:
        return error.load()
    return ActorError(error.load(), f"Actor call {wrapped_as} failed.\n{error.traceback}")


def error_from(
    rank: int, outcome: _core.Outcome, body: Body, mesh_name: str, method: str
) -> BaseException:
    """Gives the exception for a rank that has answered with anything but a result."""
    if outcome is _core.Outcome.RAISED:
        return unpack_exception(body)
    cause = bytes(body).decode(errors="replace")
    if method:
        error = SupervisionError(
            f"The actor {mesh_name} and all its descendants have failed. "
            f"Rank {rank} of the call: {cause}",
            endpoint=f"{mesh_name}.{method}()",
        )
    else:  # No actor was called.
        error = SupervisionError(f"Rank {rank} of {mesh_name}: {cause}")
    error._cause, error._outcome = cause, outcome
    return error
