"""The controller's side of calling an endpoint with distributed tensors, or for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from roost.actor import Endpoint, ProcMesh
from roost.actor._methods import Method
from roost.actor._pickling import dumps
from roost.tensor._calls import Host, Visit
from roost.tensor._errors import calling_site
from roost.tensor._handles import place_for
from roost.tensor._invocation import Given, Invocation, check_propagate, declared_changes
from roost.tensor._outbox import Route, outbox
from roost.tensor._places import active, place_of
from roost.tensor._team import Team

T = TypeVar("T")

# An actor must get its visits in the order in which the streams wait for them.
_turn = threading.RLock()


def send_with_tensors(
    endpoint: Endpoint[..., Any],
    index: int | None,
    arguments: tuple[Any, Any],
    send: Callable[[Visit], T],
) -> T:
    """To all actors, or the one at `index`. What `send` gets takes the place of the arguments."""
    given, name = Given(arguments), ".".join(endpoint._name)
    place = place_for(given.handles, name, on_any_mesh=True)
    ranks, team = endpoint._mesh._region.ranks(), place.team
    if endpoint._mesh._procs != team.crew.procs or not set(ranks) <= set(team.ranks):
        raise TypeError(
            f"a tensor is on the mesh {place.describe()}, which lacks procs of {name}; copy it "
            "over with `tensor.to_mesh(mesh)`"
        )
    called = Team(team.crew, tuple(ranks if index is None else [ranks[index]]), (), ())
    changed = declared_changes(endpoint._method.propagate, given, name)
    return _visit(endpoint, given, Route(called, place.stream_id), team, changed, None, send)


def rref(
    endpoint: Endpoint[..., Any], arguments: tuple[Any, Any], send: Callable[[Visit], None]
) -> Any:
    actors, name, method = endpoint._mesh, ".".join(endpoint._name), endpoint._method
    if method.explicit_port:
        raise ValueError(f"{name} answers through a port, so it has no rref")
    check_propagate(method.propagate)
    given = Given(arguments)
    procs_name, restart = actors._home
    procs = ProcMesh(procs_name, actors._procs, actors._region, None, restart)
    place = place_of(procs, active.stream)
    with place.mesh.activate():
        place_for(given.handles, name)
    invocation = Invocation(name, method.propagate, given, place, (actors._mailbox, name))
    _visit(endpoint, given, place, place.team, invocation.changed, invocation.kept_as, send)
    return invocation.result()


def _visit(
    endpoint: Endpoint[..., Any],
    given: Given,
    route: Route,
    team: Team,
    changed: list[int],
    kept_as: int | None,
    send: Callable[[Visit], T],
) -> T:
    probe = dumps(Endpoint(endpoint._mesh, "_answer_probe", Method(None, False, False)))
    terms = calling_site(), ".".join(endpoint._name), team, given.arguments, changed, kept_as
    with _turn:
        with outbox.lock:
            key = next(outbox.numbers)
            outbox.add(route, Host(*terms, key, probe))
        try:
            outbox.flush()
            return send(Visit(team.crew.mailbox, key, given.body, kept_as is not None))
        except BaseException:
            team.crew.tell(route.team.ranks, "cancel", key)
            raise
