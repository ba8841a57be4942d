"""Named actors, one of each in the job, that live in the controller's process."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

from roost import _core
from roost.actor._errors import MeshFailure, error_from
from roost.actor._meshes.actors import Actor, ActorMesh
from roost.actor._meshes.context import this_proc
from roost.actor._meshes.procs import on_controller
from roost.actor._messaging.future import Future

A = TypeVar("A", bound=Actor)

# Only the controller's own thread for tasks and failures uses these.
_spawned: dict[str, ActorMesh] = {}
_causes: dict[int, str] = {}


def get_or_spawn_controller(name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """Gives the job's one actor of that name, which lives in the controller's process.

    The first to ask for it decides its class and arguments.
    """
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
