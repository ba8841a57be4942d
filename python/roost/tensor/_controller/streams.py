"""Where the controller's values live and its operations go: streams, meshes and handles.

A handle belongs to one stream on one mesh, and another stream must borrow it to use it.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from roost.actor import ProcMesh, this_proc
from roost.actor._runtime import Procs, running_actor_id
from roost.tensor._controller.outbox import Route, outbox
from roost.tensor._controller.type_errors import type_error
from roost.tensor._errors import CallSite, describe_call_site, find_call_site
from roost.tensor._groups import POOL_NAME, WorkerGroup, WorkerPool
from roost.tensor._specs import Spec
from roost.tensor._workers.actor import Worker
from roost.tensor._workers.commands import Alias, AwaitSignal, EndStream, Idle, Signal

T = TypeVar("T", bound="TensorWithHandle")

_stream_ids = itertools.count()


def _end_stream(stream: int, pools: set[WorkerPool]) -> None:
    for pool in pools:
        outbox.add(Route(WorkerGroup(pool, pool.ranks, (), ()), stream), EndStream())


class Stream:
    """Operations that run in order. Each proc runs those of different streams at the same time."""

    def __init__(self, name: str) -> None:
        self.name = name
        """What errors call it."""
        self._id = next(_stream_ids)
        self._locations: weakref.WeakValueDictionary[WorkerGroup, Location] = (
            weakref.WeakValueDictionary()
        )
        self._pools: set[WorkerPool] = set()
        weakref.finalize(self, _end_stream, self._id, self._pools).atexit = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[Stream]:
        """Gives a context in which this thread's operations go to this stream."""
        earlier = active.stream
        active.move(active.mesh, self)
        try:
            yield self
        finally:
            active.move(active.mesh, earlier)

    def borrow(self, tensor: T, mutable: bool = False) -> tuple[T, Borrow]:
        """Gives this stream the use of another's tensor, without a copy, until the borrow ends.

        Args:
            tensor: A distributed tensor of another stream. Meanwhile it can only be read there.
            mutable: Lets this stream change it. Then its own stream cannot use it at all.

        Returns:
            The tensor for this stream, and the Borrow.
        """
        return _borrow(self, tensor, mutable)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class Location(Route):
    """A stream on a mesh. There is only one object for each pair that is in use."""

    def __init__(self, group: WorkerGroup, mesh: ProcMesh, stream: Stream) -> None:
        super().__init__(group, stream._id)
        self.mesh = mesh
        self.stream = stream

    def on(self, stream: Stream) -> Location:
        return _location(self.group, self.mesh, stream)

    def describe(self) -> str:
        ranks = self.group.ranks
        listing = ", ".join(map(str, ranks[:4])) + ", ..." * (len(ranks) > 4)
        name = f"{self.mesh._name}-{self.group.pool.mailbox % 2**16:04x}"
        return f"{self.group} (ranks {listing} of {name})"


def location_of(mesh: ProcMesh, stream: Stream) -> Location:
    if not isinstance(mesh, ProcMesh):
        raise TypeError(f"a mesh of procs belongs here, not a {type(mesh).__name__}")
    return _location(WorkerGroup.over(_pool_on(mesh), mesh._region), mesh, stream)


def _location(group: WorkerGroup, mesh: ProcMesh, stream: Stream) -> Location:
    with outbox.lock:
        if (location := stream._locations.get(group)) is None:
            location = stream._locations[group] = Location(group, mesh, stream)
            stream._pools.add(group.pool)
        return location


class _Active(threading.local):
    """The active mesh and stream. They are kept for each thread, as torch's own modes are."""

    def __init__(self) -> None:
        self.mesh: ProcMesh | None = None
        self.stream = _MAIN_STREAM
        self.location: Location | None = None

    def move(self, mesh: ProcMesh | None, stream: Stream) -> None:
        self.location = None if mesh is None else location_of(mesh, stream)
        self.mesh, self.stream = mesh, stream


_MAIN_STREAM = Stream("main")
active = _Active()
_pools: dict[tuple[int, int, Procs], WorkerPool] = {}


def get_active_mesh() -> ProcMesh:
    """Gives the mesh that this thread has activated, and raises ValueError if there is none."""
    if active.mesh is None:
        raise ValueError("no mesh is active; put this inside `with procs.activate():`")
    return active.mesh


def get_active_stream() -> Stream:
    """Gives the stream that this thread has activated, or else the main stream."""
    return active.stream


def _pool_on(mesh: ProcMesh) -> WorkerPool:
    """Spawns the workers on first use. The running actor owns them, and gets their failures."""
    key = outbox.id, running_actor_id(), mesh._procs
    with outbox.lock:
        if key not in _pools:
            whole = mesh._over(type(mesh._region).whole(["ranks"], [mesh._procs.size]))
            workers = whole.spawn(POOL_NAME, Worker, this_proc(), _send_first_batch)
            pool = _pools[key] = WorkerPool(mesh._procs, workers._mailbox)  # type: ignore[attr-defined]
            outbox.start(pool)
        return _pools[key]


def _send_first_batch(pool: WorkerPool, rank: int) -> None:
    """A worker asks for this at its start, since a batch tells it which commands it has missed."""
    outbox.add(Route(WorkerGroup(pool, (rank,), (), ()), _MAIN_STREAM._id), Idle())


_add = outbox.add


class Storage:
    """What a tensor shares with its views."""

    known: torch.Tensor | None = None
    """The value of a scalar that only constants have gone into, such as an optimizer's step."""
    restrictions: tuple[Restriction, ...] = ()
    lent = 0
    """How many borrows of it are open."""
    borrow: object = None
    """Keeps alive the borrow by which this stream has the storage."""


class Restriction:
    """What an open or a dropped borrow forbids."""

    def __init__(self, allows_reading: bool, reason: str, call_site: CallSite) -> None:
        self.allows_reading = allows_reading
        self._reason = reason
        self._call_site = call_site

    def __str__(self) -> str:
        return f"{self._reason}. The borrow began at:\n{describe_call_site(self._call_site)}"


class Handle:
    """The controller's reference to a value of the workers, which free it when this is dropped."""

    __slots__ = ("location", "number", "spec", "storage")

    def __init__(self, number: int, location: Location, spec: Spec, storage: Storage) -> None:
        self.number = number
        self.location = location
        self.spec = spec
        self.storage = storage

    def __del__(self, add: object = _add) -> None:  # Globals may be gone at exit.
        add(self.location, self.number)  # type: ignore[operator]


class TensorWithHandle(torch.Tensor):
    """What streams need of a distributed tensor. Tensor is its only subclass."""

    _handle: Handle

    @staticmethod
    def _wrap(handle: Handle) -> Any:
        raise NotImplementedError


def new_handle(location: Location, spec: Spec, storage: Storage | None = None) -> Handle:
    return Handle(next(outbox.numbers), location, spec, storage or Storage())


def location_for(
    handles: Sequence[Handle], operation: object, on_any_mesh: bool = False
) -> Location:
    """Says where an operation that reads these values runs, and checks that it may read them.

    Without an active mesh, it runs where they are.
    """
    location = None if on_any_mesh and handles else active.location
    if location is None:
        if not handles:
            raise ValueError(f"{operation} needs a mesh; put it inside `with procs.activate():`")
        location = handles[0].location
        if location.stream is not active.stream:
            location = location.on(active.stream)
    for handle in handles:
        if handle.location is not location:
            raise type_error(_describe_mismatch(handle.location, location, operation))
        for restriction in handle.storage.restrictions:
            if not restriction.allows_reading:
                raise type_error(f"{operation} uses a tensor that {restriction}")
    return location


def note_writes(handles: Iterable[Handle], operation: object) -> None:
    """Checks that the operation may change these values, and forgets what was known of them."""
    for handle in handles:
        for restriction in handle.storage.restrictions:
            raise type_error(f"{operation} changes a tensor that {restriction}")
        handle.storage.known = None


def _describe_mismatch(found: Location, wanted: Location, operation: object) -> str:
    if found.group != wanted.group:
        return (
            f"{operation} runs on the mesh {wanted.describe()}, and a tensor is on "
            f"{found.describe()}. Copy it over with `tensor.to_mesh(mesh)`, or activate its mesh"
        )
    return (
        f"{operation} runs in {wanted.stream}, and a tensor belongs to {found.stream}. Borrow it "
        "with `stream.borrow(tensor)`, or activate its own stream"
    )


class Borrow:
    """One stream's use of another's tensor.

    It ends at `drop`, at the end of a `with`, or once it and the borrowed tensor are gone.
    """

    def __init__(
        self, original: Handle, borrower: Location, storage: Storage, mutable: bool
    ) -> None:
        call_site, owner, stream = find_call_site(), original.location.stream, borrower.stream
        self._original: Handle | None = original
        self._borrower = borrower
        self._borrowed = weakref.ref(storage)
        reason = f"{stream} has borrowed{' to change it' * mutable}; drop the borrow first"
        self._restriction = Restriction(not mutable, reason, call_site)
        self._dropped = Restriction(
            False, f"was borrowed from {owner}, and the borrow has been dropped", call_site
        )
        original.storage.restrictions += (self._restriction,)
        if not mutable:
            storage.restrictions += (
                Restriction(True, "is borrowed only to be read; give mutable=True", call_site),
            )
        storage.borrow = self
        _order(original.location, borrower, original)

    def drop(self) -> None:
        """Ends the borrow.

        The original's stream waits for all that the other has been given so far.
        """
        storage = self._borrowed()
        if self._original is not None and storage is not None and storage.lent:
            raise TypeError("the borrowed tensor has been borrowed in turn; drop that borrow first")
        self._end()

    def _end(self) -> None:
        original, self._original = self._original, None
        if original is None:
            return
        if (storage := self._borrowed()) is not None:
            storage.restrictions += (self._dropped,)
        original.storage.restrictions = tuple(
            restriction
            for restriction in original.storage.restrictions
            if restriction is not self._restriction
        )
        original.storage.lent -= 1
        _order(self._borrower, original.location, original)

    __del__ = _end

    def __enter__(self) -> Borrow:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()


def _borrow(stream: Stream, tensor: T, mutable: bool) -> tuple[T, Borrow]:
    if not isinstance(tensor, TensorWithHandle):
        raise TypeError(f"only a distributed tensor can be borrowed, not a {type(tensor).__name__}")
    original = tensor._handle
    if original.location.stream is stream:
        raise ValueError(f"the tensor belongs to {stream} already")
    for restriction in original.storage.restrictions:
        if not restriction.allows_reading:
            raise TypeError(f"borrow needs a tensor that {restriction}")
    if mutable:
        note_writes([original], "a mutable borrow")
    handle = new_handle(original.location.on(stream), original.spec)
    original.storage.lent += 1
    made = Borrow(original, handle.location, handle.storage, mutable)
    outbox.issue(handle.location, Alias(find_call_site(), handle.number, original.number))
    return tensor._wrap(handle), made


def _order(first: Location, then: Location, tensor: Handle) -> None:
    key, is_on_gpu = next(outbox.numbers), tensor.spec.meta.device.type == "cuda"
    outbox.add(first, Signal(key, is_on_gpu))
    outbox.add(then, AwaitSignal(key, is_on_gpu))
