"""The controller's hold on a value of the workers, and the rules for using one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from roost.tensor._errors import Site, describe_site
from roost.tensor._operators import refusal
from roost.tensor._outbox import outbox
from roost.tensor._places import Place, active

if TYPE_CHECKING:
    import torch

    from roost.tensor._specs import Spec

_add = outbox.add


class Memory:
    """What a tensor shares with its views."""

    known: torch.Tensor | None = None
    """The value of a scalar that only constants have gone into, such as an optimizer's step."""
    bans: tuple[Ban, ...] = ()
    lent = 0
    """How many borrows of it are open."""
    borrow: object = None
    """Keeps alive the borrow that this has come by."""


class Ban:
    def __init__(self, allows_reading: bool, reason: str, site: Site) -> None:
        self.allows_reading = allows_reading
        self._reason = reason
        self._site = site

    def __str__(self) -> str:
        return f"{self._reason}. The borrow began at:\n{describe_site(self._site)}"


class Handle:
    """The workers free the value when this goes."""

    __slots__ = ("memory", "number", "place", "spec")

    def __init__(self, number: int, place: Place, spec: Spec, memory: Memory) -> None:
        self.number = number
        self.place = place
        self.spec = spec
        self.memory = memory

    def __del__(self, add: object = _add) -> None:  # Globals may be gone at exit.
        add(self.place, self.number)  # type: ignore[operator]


def new_handle(place: Place, spec: Spec, memory: Memory | None = None) -> Handle:
    return Handle(next(outbox.numbers), place, spec, memory or Memory())


def place_for(handles: Sequence[Handle], operation: object, on_any_mesh: bool = False) -> Place:
    """Where an operation that reads these runs. Without an active mesh, that is where they are."""
    place = None if on_any_mesh and handles else active.place
    if place is None:
        if not handles:
            raise ValueError(f"{operation} needs a mesh; put it inside `with procs.activate():`")
        place = handles[0].place
        if place.stream is not active.stream:
            place = place.on(active.stream)
    for handle in handles:
        if handle.place is not place:
            raise refusal(_misplaced(handle.place, place, operation))
        for ban in handle.memory.bans:
            if not ban.allows_reading:
                raise refusal(f"{operation} uses a tensor that {ban}")
    return place


def note_writes(handles: Iterable[Handle], operation: object) -> None:
    for handle in handles:
        for ban in handle.memory.bans:
            raise refusal(f"{operation} changes a tensor that {ban}")
        handle.memory.known = None


def _misplaced(found: Place, wanted: Place, operation: object) -> str:
    if found.team != wanted.team:
        return (
            f"{operation} runs on the mesh {wanted.describe()}, and a tensor is on "
            f"{found.describe()}. Copy it over with `tensor.to_mesh(mesh)`, or activate its mesh"
        )
    return (
        f"{operation} runs in {wanted.stream}, and a tensor belongs to {found.stream}. Borrow it "
        "with `stream.borrow(tensor)`, or activate its own stream"
    )
