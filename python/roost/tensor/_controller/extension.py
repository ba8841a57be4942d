"""What distributed tensors add to meshes and endpoints. It is registered with `roost.actor`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from roost.actor import ActorMesh, Endpoint, ProcMesh
from roost.actor._messaging.endpoint import Method
from roost.actor._serialization.bodies import dumps
from roost.tensor._controller.invocation import (
    Invocation,
    PackedArguments,
    check_propagate,
    declared_changes,
)
from roost.tensor._controller.outbox import Route, outbox
from roost.tensor._controller.streams import active, location_for, location_of, new_handle
from roost.tensor._controller.tensor import Tensor, activating, wrap
from roost.tensor._errors import find_call_site
from roost.tensor._groups import WorkerGroup
from roost.tensor._specs import TensorMeta, spec_from
from roost.tensor._workers.calls import EndpointArguments, LendToActor
from roost.tensor._workers.commands import Coordinate

T = TypeVar("T")

# An actor must get these calls in the order in which the streams wait for them.
_order_lock = threading.RLock()


class TensorExtension:
    """Implements `roost.actor`'s Extension."""

    def activate(self, procs: ProcMesh) -> AbstractContextManager[None]:
        return activating(procs)

    def has_work_on(self, procs: int) -> bool:
        return outbox.has_workers_on(procs)

    def finish_work(self, procs: int, timeout: float) -> None:
        outbox.finish(procs, timeout)

    def rank_tensor(self, procs: ProcMesh, dims: str | Sequence[str]) -> Tensor:
        location = location_of(procs, active.stream)
        labels = (dims,) if isinstance(dims, str) else tuple(dims)
        for label in labels:
            location.group.axis(label)
        handle = new_handle(
            location, spec_from(TensorMeta.dense((), torch.int64, torch.device("cpu")))
        )
        outbox.issue(location, Coordinate(find_call_site(), handle.number, location.group, labels))
        return wrap(handle)

    def send(
        self,
        endpoint: Endpoint[..., Any],
        index: int | None,
        arguments: tuple[Any, Any],
        send: Callable[[EndpointArguments], T],
    ) -> T:
        """Lends the tensors to the actors, and has `send` transmit their EndpointArguments."""
        given, name = PackedArguments(arguments), ".".join(endpoint._name)
        location = location_for(given.handles, name, on_any_mesh=True)
        ranks, group = endpoint._mesh._region.ranks(), location.group
        if endpoint._mesh._procs != group.pool.procs or not set(ranks) <= set(group.ranks):
            raise TypeError(
                f"a tensor is on the mesh {location.describe()}, which lacks procs of {name}; "
                "copy it over with `tensor.to_mesh(mesh)`"
            )
        called = WorkerGroup(group.pool, tuple(ranks if index is None else [ranks[index]]), (), ())
        changed = declared_changes(endpoint._method.propagate, given, name)
        return _lend(endpoint, given, Route(called, location.stream_id), group, changed, None, send)

    def rref(
        self,
        endpoint: Endpoint[..., Any],
        arguments: tuple[Any, Any],
        send: Callable[[EndpointArguments], None],
    ) -> Any:
        actors, name, method = endpoint._mesh, ".".join(endpoint._name), endpoint._method
        if method.explicit_port:
            raise ValueError(f"{name} answers through a port, so it has no rref")
        check_propagate(method.propagate)
        given = PackedArguments(arguments)
        assert isinstance(actors, ActorMesh)
        procs = ProcMesh(actors._procs_name, actors._procs, actors._region, None, actors._restart)
        location = location_of(procs, active.stream)
        with location.mesh.activate():
            location_for(given.handles, name)
        invocation = Invocation(name, method.propagate, given, location, (actors._mailbox, name))
        _lend(
            endpoint, given, location, location.group, invocation.changed, invocation.kept_as, send
        )
        return invocation.result()


def _lend(
    endpoint: Endpoint[..., Any],
    given: PackedArguments,
    route: Route,
    group: WorkerGroup,
    changed: list[int],
    kept_as: int | None,
    send: Callable[[EndpointArguments], T],
) -> T:
    probe = dumps(Endpoint(endpoint._mesh, "_roost_ping", Method(None, False, False)))
    fields = find_call_site(), ".".join(endpoint._name), group, given.arguments, changed, kept_as
    with _order_lock:
        with outbox.lock:
            key = next(outbox.numbers)
            outbox.add(route, LendToActor(*fields, key, probe))
        try:
            outbox.flush()
            return send(EndpointArguments(group.pool.mailbox, key, given.body, kept_as is not None))
        except BaseException:
            group.pool.cast(route.group.ranks, "cancel", key)
            raise
