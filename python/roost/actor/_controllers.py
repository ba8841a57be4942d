"""Named actors, one of each in the job, that live in the controller's process."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

from roost import _core
from roost.actor._actor import Actor, ActorMesh
from roost.actor._errors import MeshFailure, error_from
from roost.actor._future import Future
from roost.actor._proc_mesh import on_controller, this_proc

A = TypeVar("A", bound=Actor)

# Only the controller's own thread for tasks and failures uses these.
_spawned: dict[str, ActorMesh] = {}
_causes: dict[int, str] = {}


def get_or_spawn_controller(name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """The job's actor of that name. The first to ask for it decides its class and arguments."""
    return on_controller(functools.partial(_look_up, name, cls, args, kwargs))


def _look_up(name: str, cls: type[A], args: Any, kwargs: Any) -> A:
    if name not in _spawned:
        _spawned[name] = cast(ActorMesh, this_proc().spawn(name, cls, *args, **kwargs))
    if (cause := _causes.get(_spawned[name]._mailbox)) is not None:
        raise error_from(0, _core.Outcome.FAILED, cause.encode(), name, "__init__")
    return cast(A, _spawned[name])


def note_failure(mesh: int, failure: MeshFailure) -> None:
    if failure.mesh_name in _spawned:
        _causes[mesh] = failure.cause
