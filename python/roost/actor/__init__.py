"""Actors on meshes of processes, with supervision. See docs/actors.md."""

from roost import config
from roost.actor._actor import Actor, ActorMesh
from roost.actor._context import (
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from roost.actor._controllers import get_or_spawn_controller
from roost.actor._endpoint import Accumulator, Endpoint, as_endpoint, send
from roost.actor._errors import ActorError, MeshFailure, SupervisionError, UndeliverableMessage
from roost.actor._future import Future, returns_future
from roost.actor._host_mesh import HostMesh, this_host
from roost.actor._left_out import debug_controller
from roost.actor._methods import concurrent_endpoint, endpoint
from roost.actor._port import Channel, Port, PortReceiver
from roost.actor._proc import unhandled_fault_hook
from roost.actor._proc_mesh import ProcMesh, this_proc
from roost.actor._recipes import BootstrapCommand, default_bootstrap_cmd
from roost.actor._restart import Restart
from roost.actor._shape import Extent, Point
from roost.actor._shutdown import shutdown_context
from roost.actor._telemetry import get_meter, span, traced
from roost.actor._value_mesh import ValueMesh
from roost.actor._workers import (
    ChannelTransport,
    attach,
    attach_to_workers,
    enable_transport,
    hosts_from_config,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "BootstrapCommand",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "Restart",
    "SupervisionError",
    "UndeliverableMessage",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]
