"""Roost keeps training going through faults, on an actor runtime.

`roost.actor` has the actors and meshes, and needs no torch. `roost.ft` has the training loop, and
`roost.tensor` the distributed tensors.
"""

import importlib
from typing import TYPE_CHECKING, Any

from roost._common import plugins
from roost._core import GpuError, RoostError
from roost._device import local_device

if TYPE_CHECKING:
    from roost.tensor import RemoteException as RemoteException
    from roost.tensor import Stream as Stream
    from roost.tensor import Tensor as Tensor
    from roost.tensor import fetch_shard as fetch_shard
    from roost.tensor import get_active_mesh as get_active_mesh
    from roost.tensor import get_active_stream as get_active_stream
    from roost.tensor import inspect as inspect
    from roost.tensor import no_mesh as no_mesh
    from roost.tensor import reduce as reduce
    from roost.tensor import reduce_ as reduce_
    from roost.tensor import remote as remote
    from roost.tensor import slice_mesh as slice_mesh
    from roost.tensor import to_mesh as to_mesh

__all__ = ["GpuError", "RoostError", "local_device"]

# Lower packages load these on first use; see roost/_common/plugins.py.
plugins.declare("actor extension", "roost.tensor")
plugins.declare("monarch", "roost._compat._stubs")

# These come from `roost.tensor` on first use, since that imports torch.
_OF_TENSORS = """
    RemoteException Stream Tensor fetch_shard get_active_mesh get_active_stream inspect no_mesh
    reduce reduce_ remote slice_mesh to_mesh
""".split()  # noqa: SIM905

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "tensor" and name not in _OF_TENSORS:
            raise AttributeError(f"module 'roost' has no attribute {name!r}")
        tensor = importlib.import_module("roost.tensor")
        return tensor if name == "tensor" else getattr(tensor, name)
