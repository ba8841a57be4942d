"""The variables that Roost sets for NCCL and RCCL. A user's own value always stays."""

from __future__ import annotations

import os
import secrets

# NCCL picks by topology and by what the switch has free, and each choice sums in its own order.
_ONE_ORDER = {
    "NCCL_ALGO": "Ring",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
    "RCCL_MSCCL_ENABLE": "0",
    "RCCL_MSCCLPP_ENABLE": "0",
}


def pin_nccl_algorithm() -> None:
    """For the communicators that torch makes from now on."""
    for name, value in _ONE_ORDER.items():
        os.environ.setdefault(name, value)


def choose_nccl_interface(interface: str | None) -> None:
    if interface is not None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def shares_gpus() -> bool:
    return os.environ.get("ROOST_SHARE_GPUS") == "1"


def pose_as_own_host() -> None:
    """NCCL refuses two ranks on one GPU only if it takes them to be on one host."""
    if shares_gpus():
        os.environ["NCCL_HOSTID"] = f"roost-{secrets.token_hex(8)}"
