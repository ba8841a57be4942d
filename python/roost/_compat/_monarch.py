"""The names that Monarch's programs import, and that Roost's own modules have no use for."""

from __future__ import annotations

import enum
import os
import socket
from typing import Any, NoReturn

from roost import actor, config
from roost._common.addresses import join_address
from roost._compat import _telemetry
from roost._compat._commands import exec_command
from roost.actor._context import Instance
from roost.actor._endpoint import NotAnEndpoint
from roost.actor._left_out import left_out
from roost.actor._methods import EndpointMethod
from roost.actor._port import RankedPortReceiver
from roost.actor._shape import Mesh
from roost.spmd import AddrType


class Encoding(enum.Enum):
    """For the setting `default_encoding`, which has no effect."""

    Bincode = enum.auto()
    Json = enum.auto()
    Multipart = enum.auto()


class KubeConfig(os.PathLike[str]):
    """Roost takes the file's path."""

    def __init__(self, local: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(local or "")

    @classmethod
    def from_path(cls, path: str) -> KubeConfig:
        return cls(os.path.expanduser(path))  # noqa: PTH111

    @classmethod
    def from_config(cls, configuration: object) -> NoReturn:
        left_out("KubeConfig.from_config")

    def __fspath__(self) -> str:
        return self._path


class RDMAReadTransferWarning(Warning):
    """Roost has no cause to give it."""


class RDMAWriteTransferWarning(Warning):
    """Roost has no cause to give it."""


def get_ipaddr(hostname: str, port: int, addr_type: AddrType = AddrType.Default) -> str:
    return str(socket.getaddrinfo(hostname, port, addr_type.value, socket.SOCK_STREAM)[0][4][0])


def get_sockaddr(hostname: str, port: int) -> str:
    return join_address(get_ipaddr(hostname, port), port).removeprefix("tcp://")


def reload_config_from_env() -> None:
    """Roost reads none of its settings from variables."""


class _LeftOut(type):
    """Of a name that can be imported and stand in annotations, and says more at its first use."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        left_out(cls.__name__)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        left_out(cls.__name__)


def _left_out(names: str) -> dict[str, Any]:
    made = {name: _LeftOut(name, (), {"__module__": __name__}) for name in names.split()}
    return {name: globals().setdefault(name, each) for name, each in made.items()}  # For pickle.


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


_SETTINGS = {name: getattr(config, name) for name in config.__all__}
_SHAPES = _left_out("NDSlice Selection Shape Slice")

# By the module of Roost's that Monarch's public one is.
PUBLIC: dict[str, dict[str, Any]] = {
    "roost": {
        **_SETTINGS,
        **_SHAPES,
        **_named(actor.Extent, actor.Future),
        **_left_out("OpaqueRef RemoteProcessGroup Simulator call_on_shard_and_fetch coalescing"),
        **_left_out("grad_function grad_generator show"),
    },
    "roost.actor": _left_out("ProcId Uid"),
    "roost.config": _named(Encoding),
    "roost.job": {
        "DEFAULT_JOB_PATH": ".roost/job_state.pkl",  # To import roost.job for it would be slow.
        **_named(_telemetry.MeshAdminConfig, _telemetry.TelemetryConfig),
        **_named(actor.hosts_from_config, exec_command),
        **_left_out("PortForwarder load_current_job set_current_job shell"),
    },
    "roost.job.kubernetes": _named(KubeConfig),
    "roost.rdma": _named(RDMAReadTransferWarning, RDMAWriteTransferWarning),
}
# Those that only its private modules have.
PRIVATE: dict[str, dict[str, Any]] = {
    "roost.actor": {
        "EndpointProperty": EndpointMethod,
        "MeshTrait": Mesh,
        "METER": _telemetry.METER,
        "UndeliverableMessageEnvelope": actor.UndeliverableMessage,
        **_SETTINGS,
        **_SHAPES,
        **_named(Encoding, Instance, NotAnEndpoint, RankedPortReceiver, reload_config_from_env),
        **_named(_telemetry.TracingForwarder, _telemetry.get_monarch_tracer),
        **_named(_telemetry.instant_event, _telemetry.log_with_tracing),
    },
    "roost.job": _left_out("BatchJob LoginJob SSHJob"),
    "roost.spmd": _named(get_ipaddr, get_sockaddr),
}
