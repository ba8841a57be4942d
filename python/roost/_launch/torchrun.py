"""Gives each replica what torchrun gives a job."""

from __future__ import annotations

import importlib
import os
import re
import socket
from dataclasses import dataclass
from typing import Any

from roost._common.addresses import interface_with, is_own
from roost._common.errors import InputError
from roost._common.nccl import choose_nccl_interface, pin_nccl_algorithm, pose_as_own_host
from roost._launch.plan import Plan
from roost._launch.site import LOOPBACK, HostInfo


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of one incarnation find each other."""

    host: str
    port: int
    restarts: int


def replicas_for(nnodes: str) -> dict[str, int]:
    match = re.fullmatch(r"(?:(\d{1,4}):)?(\d{1,4})", nnodes.strip())
    if match is None or not 1 <= int(match[1] or 1) <= int(match[2]) <= 1024:
        raise InputError(f"--nnodes takes N or MIN:N, from 1 to 1024, not {nnodes!r}")
    return {"replicas": int(match[2])} | ({"min_replicas": int(match[1])} if match[1] else {})


def open_store(host: str = LOOPBACK) -> tuple[object, int]:
    """Where the ranks meet. Left to itself, torch would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return _serve(host, socket.create_server((host if is_own(host) else "", 0), family=family))


def reserve_store_port() -> int:
    """For a replica of one proc, which meets nobody. Returns a port at which nothing listens.

    `init_process_group` gets a store in memory. The port opens only if the script itself makes a
    TCPStore for it, since that takes no token.
    """
    from torch.distributed import HashStore, TCPStore  # type: ignore[attr-defined]

    reserved = socket.socket()
    served: list[object] = []
    reserved.bind((LOOPBACK, 0))
    own_port: int = reserved.getsockname()[1]
    rendezvous = vars(importlib.import_module("torch.distributed.rendezvous"))
    create, connect = rendezvous["_create_c10d_store"], TCPStore.__init__

    def create_in_memory(host: str, port: int, rank: int, size: int, *rest: Any) -> object:
        return HashStore() if size == 1 else create(host, port, rank, size, *rest)

    def open_and_connect(store: TCPStore, *args: Any, **kwargs: Any) -> None:
        if own_port in (*args[1:2], kwargs.get("port")) and not served:
            served.append(None)  # The server is a TCPStore too.
            reserved.listen()
            served.append(_serve(LOOPBACK, reserved))
        connect(store, *args, **kwargs)

    rendezvous["_create_c10d_store"] = create_in_memory
    TCPStore.__init__ = open_and_connect  # type: ignore[method-assign,assignment]
    return own_port


def _serve(host: str, listener: socket.socket) -> tuple[object, int]:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    port = listener.getsockname()[1]
    descriptor = listener.detach()
    # Under torch 2.7, the server on libuv takes no socket.
    return TCPStore(
        host, port, None, True, wait_for_workers=False, master_listen_fd=descriptor, use_libuv=False
    ), port


def set_variables(
    plan: Plan, host: HostInfo, replica: int, rank: int, rendezvous: Rendezvous
) -> None:
    settings = plan.settings
    nth_host, local_rank = divmod(rank, settings.ranks_per_host)
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), settings.procs_per_replica),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": settings.ranks_per_host,
        "GROUP_RANK": nth_host,
        "GROUP_WORLD_SIZE": settings.hosts_per_replica,
        "ROLE_NAME": "default",
        "MASTER_ADDR": rendezvous.host,
        "MASTER_PORT": rendezvous.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": plan.run_id,
        "TORCHELASTIC_RESTART_COUNT": rendezvous.restarts,
        "TORCHELASTIC_MAX_RESTARTS": -1 if settings.max_restarts is None else settings.max_restarts,
        "ROOST_REPLICA": replica,
        "ROOST_VERIFYING": "" if plan.rerun is None else 1,
        "REPLICA_GROUP_ID": replica,
        "NUM_REPLICA_GROUPS": settings.replicas,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if (
        interface := interface_with(host.ip) if settings.hosts_per_replica > 1 else "lo"
    ) is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    choose_nccl_interface("lo" if settings.is_local else settings.interface)
    pose_as_own_host()
    # Before the script makes its communicators, and so before it can say that it is elastic.
    is_exact = settings.batch != "elastic" and settings.sync in (None, "step")
    if settings.procs_per_replica > 1 and is_exact:
        pin_nccl_algorithm()
