"""Actors on meshes of processes, with supervision. See docs/actors.md."""

from roost.actor._actor import Actor, ActorMesh
from roost.actor._context import current_rank, current_size
from roost.actor._endpoint import Endpoint, endpoint
from roost.actor._errors import ActorError, MeshFailure, SupervisionError
from roost.actor._future import Future
from roost.actor._port import Channel, Port, PortReceiver
from roost.actor._proc import unhandled_fault_hook
from roost.actor._proc_mesh import HostMesh, ProcMesh, this_host, this_proc
from roost.actor._shape import Extent, Point
from roost.actor._value_mesh import ValueMesh

__all__ = [
    "Actor",
    "ActorError",
    "ActorMesh",
    "Channel",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "current_rank",
    "current_size",
    "endpoint",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
]
