"""FORMER NAME"""

from roost.rdma._engines import listening_address

__all__ = ["listening_address"]
