"""Tensors spread over a mesh of procs, and driven from one program. See docs/actors/tensors.md."""

# The modules at the top describe tensors and serve both sides. `_workers` holds the values and
# runs commands, `_controller` issues those commands, and `_publishing` has `Weights`.

from roost.actor._messaging.extension import register_extension
from roost.tensor._controller.extension import TensorExtension
from roost.tensor._controller.remote import follow_manual_seed, remote
from roost.tensor._controller.sharded import Sharded, replicate, shard
from roost.tensor._controller.streams import Borrow, Stream, get_active_mesh, get_active_stream
from roost.tensor._controller.tensor import Tensor, no_mesh
from roost.tensor._controller.trees import (
    fetch_shard,
    inspect,
    reduce,
    reduce_,
    slice_mesh,
    to_mesh,
)
from roost.tensor._errors import RemoteException
from roost.tensor._publishing.weights import Weights
from roost.tensor._shard import Shard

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

register_extension(TensorExtension())
follow_manual_seed()
