"""Memory that other processes read and write without running its owner's code. See docs/rdma.md."""

from roost.rdma._buffer import RDMAAction, RDMABuffer
from roost.rdma._station import (
    RDMATcpFallbackWarning,
    get_rdma_backend,
    is_ibverbs_available,
    is_rdma_available,
)

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMATcpFallbackWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]
