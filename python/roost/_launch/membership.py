"""What a launcher hands to the `roost.ft.Replica` in its process."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roost import _core
from roost._launch.events import Event, Position
from roost._launch.settings import JobSettings


class Dismissed(_core.RoostError):
    """The lighthouse has put this replica out of the job."""

    def __init__(self, reason: _core.Reason, message: str) -> None:
        super().__init__(message)
        self._reason = reason


class JobOver(SystemExit):
    """Ends a replica that came after the job's end, before it can overwrite any result."""


@dataclass(eq=False)
class Membership:
    run_id: str
    view_store: Path
    token: _core.Token
    report: Callable[[Event], None]
    replicas: int = 1
    replica: int = 0
    incarnation: int = 1
    lighthouse: _core.Lighthouse | None = None
    """Only for a replica that is alone."""

    # Set by the Replica.
    participant: _core.Participant | None = None
    position: Position | None = None

    def __post_init__(self) -> None:
        _live.add(self)


_live: weakref.WeakSet[Membership] = weakref.WeakSet()
_granted: Membership | None = None


def grant(membership: Membership) -> None:
    global _granted
    _granted = membership


def take_membership(shares: int) -> Membership:
    if _granted is None:
        return _alone()
    if _granted.participant is not None:
        raise RuntimeError("a process of a job can make only one Replica")
    if _granted.replicas > shares:
        raise ValueError(f"{_granted.replicas} replicas need at least as many shares, not {shares}")
    return _granted


def new_run_id() -> str:
    return secrets.token_hex(8)


def start_lighthouse(
    view_store: Path, token: _core.Token, settings: JobSettings
) -> _core.Lighthouse:
    return _core.Lighthouse(
        bytes(view_store),
        token,
        replicas=settings.replicas,
        min_replicas=settings.min_replicas,
        silence_timeout=settings.silence_timeout,
        hang_timeout=settings.hang_timeout,
    )


def _alone() -> Membership:
    """A job of one, with its lighthouse in this process, so that it runs the same code."""
    view_store = Path(tempfile.mkdtemp(prefix="roost-"))
    token = _core.Token.generate()
    lighthouse = start_lighthouse(view_store, token, JobSettings(replicas=1))
    membership = Membership(
        new_run_id(), view_store, token, lambda event: None, lighthouse=lighthouse
    )
    weakref.finalize(membership, _remove, view_store, os.getpid())
    return membership


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _leak_in_forked_child() -> None:
    """The child shares the parent's sockets, and would disable them by cleaning up."""
    for membership in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(membership))


os.register_at_fork(after_in_child=_leak_in_forked_child)
