"""Actors on meshes of processes, with supervision. See docs/actors/basics.md."""

# The package's layers, from the bottom: `_serialization`; the process's own state and waiting, in
# `_runtime` and `_waiting`; `_messaging`; `_meshes`; `_workers` and `_shutdown`; and `_serving`.

from typing import TYPE_CHECKING

from roost import config
from roost._common import plugins
from roost.actor._errors import ActorError, MeshFailure, SupervisionError, UndeliverableMessage
from roost.actor._meshes.actors import Actor, ActorMesh
from roost.actor._meshes.bootstrap import BootstrapCommand, default_bootstrap_cmd
from roost.actor._meshes.context import (
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
    this_proc,
)
from roost.actor._meshes.controllers import get_or_spawn_controller
from roost.actor._meshes.procs import HostMesh, ProcMesh, this_host
from roost.actor._meshes.restart import Restart
from roost.actor._messaging.decorators import concurrent_endpoint, endpoint
from roost.actor._messaging.endpoint import Accumulator, Endpoint, as_endpoint, send
from roost.actor._messaging.future import Future, returns_future
from roost.actor._messaging.port import Channel, Port, PortReceiver
from roost.actor._runtime import start_controller_with
from roost.actor._serving.proc_server import become_controller, unhandled_fault_hook
from roost.actor._shape import Extent, Point, ValueMesh
from roost.actor._shutdown import shutdown_context
from roost.actor._telemetry import get_meter, span, traced
from roost.actor._workers import (
    ChannelTransport,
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

start_controller_with(become_controller)

if not TYPE_CHECKING:
    __getattr__ = plugins.module_getattr(__name__, "monarch", ["attach", "debug_controller"])
