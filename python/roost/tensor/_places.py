"""Where the controller's operations go: the active mesh and the active stream."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from roost.actor import ProcMesh, this_proc
from roost.actor._context import running_actor_id
from roost.actor._runtime import Procs
from roost.tensor._commands import EndStream, Idle
from roost.tensor._outbox import Route, outbox
from roost.tensor._team import NAME, Crew, Team
from roost.tensor._worker import Worker

if TYPE_CHECKING:
    from roost.tensor._borrowing import Borrow
    from roost.tensor._tensor import Tensor

_stream_ids = itertools.count()


def _end_stream(stream: int, crews: set[Crew]) -> None:
    for crew in crews:
        outbox.add(Route(Team(crew, crew.ranks, (), ()), stream), EndStream())


class Stream:
    """Operations that run in order. Each proc runs those of different streams at the same time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._id = next(_stream_ids)
        self._places: weakref.WeakValueDictionary[Team, Place] = weakref.WeakValueDictionary()
        self._crews: set[Crew] = set()
        weakref.finalize(self, _end_stream, self._id, self._crews).atexit = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[Stream]:
        earlier = active.stream
        active.move(active.mesh, self)
        try:
            yield self
        finally:
            active.move(active.mesh, earlier)

    def borrow(self, tensor: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Gives this stream the use of another's tensor, without a copy, until the borrow ends.

        Meanwhile the original can only be read; or with `mutable`, not be used at all.
        """
        from roost.tensor._borrowing import borrow  # Tensors know their streams.

        return borrow(self, tensor, mutable)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class Place(Route):
    """There is one for each mesh and stream that is in use."""

    def __init__(self, team: Team, mesh: ProcMesh, stream: Stream) -> None:
        super().__init__(team, stream._id)
        self.mesh = mesh
        self.stream = stream

    def on(self, stream: Stream) -> Place:
        return _place(self.team, self.mesh, stream)

    def describe(self) -> str:
        ranks = self.team.ranks
        listing = ", ".join(map(str, ranks[:4])) + ", ..." * (len(ranks) > 4)
        name = f"{self.mesh._name}-{self.team.crew.mailbox % 2**16:04x}"
        return f"{self.team} (ranks {listing} of {name})"


def place_of(mesh: ProcMesh, stream: Stream) -> Place:
    if not isinstance(mesh, ProcMesh):
        raise TypeError(f"a mesh of procs belongs here, not a {type(mesh).__name__}")
    return _place(Team.over(_crew_on(mesh), mesh._region), mesh, stream)


def _place(team: Team, mesh: ProcMesh, stream: Stream) -> Place:
    with outbox.lock:
        if (place := stream._places.get(team)) is None:
            place = stream._places[team] = Place(team, mesh, stream)
            stream._crews.add(team.crew)
        return place


class _Active(threading.local):
    """By thread, as torch's own modes are."""

    def __init__(self) -> None:
        self.mesh: ProcMesh | None = None
        self.stream = _MAIN_STREAM
        self.place: Place | None = None

    def move(self, mesh: ProcMesh | None, stream: Stream) -> None:
        self.place = None if mesh is None else place_of(mesh, stream)
        self.mesh, self.stream = mesh, stream


_MAIN_STREAM = Stream("main")
active = _Active()
_crews: dict[tuple[int, int, Procs], Crew] = {}


def get_active_mesh() -> ProcMesh:
    if active.mesh is None:
        raise ValueError("no mesh is active; put this inside `with procs.activate():`")
    return active.mesh


def get_active_stream() -> Stream:
    return active.stream


def _crew_on(mesh: ProcMesh) -> Crew:
    """The running actor owns it, and so hears of its failures."""
    key = outbox.id, running_actor_id(), mesh._procs
    with outbox.lock:
        if key not in _crews:
            count = len(mesh._procs.hosts) * mesh._procs.per_host
            whole = mesh._over(type(mesh._region).whole(["ranks"], [count]))
            workers = whole.spawn(NAME, Worker, this_proc())
            crew = _crews[key] = Crew(mesh._procs, workers._mailbox)  # type: ignore[attr-defined]
            outbox.start(crew)
        return _crews[key]


def greet(crew: Crew, rank: int) -> None:
    """A worker asks for this at its start. A batch tells it which commands it has missed."""
    outbox.add(Route(Team(crew, (rank,), (), ()), _MAIN_STREAM._id), Idle())
