"""Memory that other processes read and write without running its owner's code.

See docs/actors/rdma.md.
"""

from typing import TYPE_CHECKING

from roost._common import plugins
from roost.rdma._buffer import RDMAAction, RDMABuffer
from roost.rdma._engines import RDMATcpFallbackWarning, get_rdma_backend, is_ibverbs_available

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMATcpFallbackWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]

if not TYPE_CHECKING:
    __getattr__ = plugins.module_getattr(__name__, "monarch", ["is_rdma_available"])
