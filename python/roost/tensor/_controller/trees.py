"""Moves and fetches all the distributed tensors in a tree of lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from roost.actor import Future, ProcMesh
from roost.actor._messaging.future import resolved
from roost.actor._serialization.bodies import Body, unpack
from roost.tensor._controller.communication import readable_location
from roost.tensor._controller.outbox import outbox
from roost.tensor._controller.streams import Handle, Stream
from roost.tensor._controller.tensor import Tensor, TensorSlice
from roost.tensor._errors import checked
from roost.tensor._workers.commands import Fetch


def _each(tensors: Any, function: Callable[[Tensor], Any]) -> Any:
    return tree_map_only(Tensor, function, tensors)


def reduce(
    tensors: Any, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> Any:
    """Applies `Tensor.reduce` to each distributed tensor in a tree of lists, tuples and dicts."""
    return _each(tensors, lambda tensor: tensor.reduce(dims, reduction, scatter))


def reduce_(
    tensors: Any, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> Any:
    """Applies `Tensor.reduce_` once to each distributed tensor in a tree, and returns the tree."""
    # Tied weights come twice.
    found = {id(each._handle): each for each in tree_leaves(tensors) if isinstance(each, Tensor)}
    for tensor in found.values():
        tensor.reduce_(dims, reduction, scatter)
    return tensors


def to_mesh(tensors: Any, mesh: ProcMesh, stream: Stream | None = None) -> Any:
    """Applies `Tensor.to_mesh` to each distributed tensor in a tree of lists, tuples and dicts."""
    return _each(tensors, lambda tensor: tensor.to_mesh(mesh, stream))


class _SlicedTree:
    def __init__(self, slices: Any) -> None:
        self._slices = slices

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Any:
        return tree_map_only(TensorSlice, lambda each: each.to_mesh(mesh, stream), self._slices)


def slice_mesh(tensors: Any, **dims: int | slice) -> _SlicedTree:
    """Applies `Tensor.slice_mesh` to each distributed tensor in a tree, for `to_mesh`."""
    return _SlicedTree(_each(tensors, lambda tensor: tensor.slice_mesh(**dims)))


def fetch_shard(
    value: Any, shard: Mapping[str, int] | None = None, **coordinates: int
) -> Future[Any]:
    """Gives a future for one rank's values of the distributed tensors in a tree, on the CPU.

    Args:
        value: A distributed tensor, or a tree of lists, tuples and dicts.
        shard: The rank's coordinates, which may also be given as keywords. A missing one is 0.
    """
    leaves, tree = tree_flatten(value)
    found = [n for n, leaf in enumerate(leaves) if type(getattr(leaf, "_handle", None)) is Handle]
    if not found:
        return resolved(value)
    handles = [leaves[index]._handle for index in found]
    location = readable_location(handles, "fetch_shard")
    position = {**(shard or {}), **coordinates}
    for label, coordinate in position.items():
        if not 0 <= coordinate < location.group.sizes[location.group.axis(label)]:
            raise IndexError(f"{label}={coordinate} is outside the mesh {location.group}")
    for index in found:
        leaves[index] = None

    def convert(bodies: list[Body]) -> Any:
        fetched = dict(zip(found, checked(unpack(bodies[0])), strict=True))
        return tree_unflatten([fetched.get(n, leaf) for n, leaf in enumerate(leaves)], tree)

    rank = location.group.ranks[location.group.index_at(position)]
    return outbox.call(location, [rank], Fetch([handle.number for handle in handles]), convert)


def inspect(value: Any, shard: Mapping[str, int] | None = None, **coordinates: int) -> Any:
    """Like `fetch_shard`, but waits for the values and returns them."""
    return fetch_shard(value, shard, **coordinates).get()
