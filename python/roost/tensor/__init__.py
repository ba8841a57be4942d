"""Tensors spread over a mesh of procs, and driven from one program. See docs/tensors.md."""

from roost.tensor._tensor import Tensor  # First: the others are imported at its end.

# isort: split
from roost.tensor._borrowing import Borrow
from roost.tensor._dispatch import no_mesh
from roost.tensor._errors import RemoteException
from roost.tensor._moving import fetch_shard, inspect, reduce, reduce_, slice_mesh, to_mesh
from roost.tensor._places import Stream, get_active_mesh, get_active_stream
from roost.tensor._remote import remote
from roost.tensor._seeding import follow_manual_seed
from roost.tensor._shard import Shard
from roost.tensor._sharded import Sharded, replicate, shard
from roost.tensor._weights import Weights

__all__ = [
    "Borrow",
    "RemoteException",
    "Shard",
    "Sharded",
    "Stream",
    "Tensor",
    "Weights",
    "fetch_shard",
    "get_active_mesh",
    "get_active_stream",
    "inspect",
    "no_mesh",
    "reduce",
    "reduce_",
    "remote",
    "replicate",
    "shard",
    "slice_mesh",
    "to_mesh",
]

follow_manual_seed()
