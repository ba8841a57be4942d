"""The names that Monarch's programs import, and that Roost's own modules have no use for."""

from __future__ import annotations

import enum
import os
import socket
from typing import Any, NoReturn

from roost import actor, config
from roost._common.addresses import join_address
from roost._common.unsupported import unsupported
from roost._compat import _stubs, _telemetry
from roost._compat._commands import exec_command
from roost.actor._meshes.context import Instance
from roost.actor._messaging.decorators import EndpointMethod
from roost.actor._messaging.endpoint import NotAnEndpoint
from roost.actor._messaging.port import RankedPortReceiver
from roost.actor._shape import Mesh
from roost.spmd import AddrType


class Encoding(enum.Enum):
    """The values of the setting `default_encoding`, which has no effect."""

    Bincode = enum.auto()
    Json = enum.auto()
    Multipart = enum.auto()


class KubeConfig(os.PathLike[str]):
    """The path of a kubeconfig file, which is all that Roost needs of it."""

    def __init__(self, local: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(local or "")

    @classmethod
    def from_path(cls, path: str) -> KubeConfig:
        return cls(os.path.expanduser(path))  # noqa: PTH111

    @classmethod
    def from_config(cls, configuration: object) -> NoReturn:
        unsupported("KubeConfig.from_config")

    def __fspath__(self) -> str:
        return self._path


class RDMAReadTransferWarning(Warning):
    """Roost never gives this warning."""


class RDMAWriteTransferWarning(Warning):
    """Roost never gives this warning."""


def get_ipaddr(hostname: str, port: int, addr_type: AddrType = AddrType.Default) -> str:
    return str(socket.getaddrinfo(hostname, port, addr_type.value, socket.SOCK_STREAM)[0][4][0])


def get_sockaddr(hostname: str, port: int) -> str:
    return join_address(get_ipaddr(hostname, port), port).removeprefix("tcp://")


def reload_config_from_env() -> None:
    """Roost reads none of its settings from variables."""


class _Unsupported(type):
    """The metaclass of a name that can be imported and used in annotations, but raises if used."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        unsupported(cls.__name__)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        unsupported(cls.__name__)


def _unsupported(names: str) -> dict[str, Any]:
    made = {name: _Unsupported(name, (), {"__module__": __name__}) for name in names.split()}
    return {
        name: globals().setdefault(name, each) for name, each in made.items()
    }  # Pickle looks there.


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


_SETTINGS = {name: getattr(config, name) for name in config.__all__}
_SHAPES = _unsupported("NDSlice Selection Shape Slice")

# The names that Monarch's public modules add to each of Roost's.
PUBLIC: dict[str, dict[str, Any]] = {
    "roost": {
        **_SETTINGS,
        **_SHAPES,
        **_named(actor.Extent, actor.Future),
        **_unsupported("OpaqueRef RemoteProcessGroup Simulator call_on_shard_and_fetch coalescing"),
        **_unsupported("grad_function grad_generator show"),
    },
    "roost.actor": {**_named(_stubs.attach, _stubs.debug_controller), **_unsupported("ProcId Uid")},
    "roost.config": _named(Encoding),
    "roost.job": {
        "DEFAULT_JOB_PATH": ".roost/job_state.pkl",  # To import roost.job for it would be slow.
        **_named(_telemetry.MeshAdminConfig, _telemetry.TelemetryConfig),
        **_named(actor.hosts_from_config, exec_command),
        **_unsupported("PortForwarder load_current_job set_current_job shell"),
    },
    "roost.job.kubernetes": _named(KubeConfig),
    "roost.rdma": _named(
        RDMAReadTransferWarning, RDMAWriteTransferWarning, _stubs.is_rdma_available
    ),
}
# The names that only Monarch's private modules add.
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
    "roost.job": _unsupported("BatchJob LoginJob SSHJob"),
    "roost.spmd": _named(get_ipaddr, get_sockaddr),
}
