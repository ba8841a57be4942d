"""Monarch's names for its telemetry. What they record goes to OpenTelemetry."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from opentelemetry import metrics, trace

METER = metrics.get_meter("roost")


@dataclass
class TelemetryConfig:
    """Has no effect."""

    retention_secs: int = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30.0


@dataclass
class MeshAdminConfig:
    """Has no effect."""

    admin_addr: str | None = None


class TracingForwarder(logging.Handler):
    """Makes each record an event of the current span."""

    def emit(self, record: logging.LogRecord) -> None:
        instant_event(self.format(record))
        # With any handler at all, Python would not print a warning that has nowhere else to go.
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if not all(isinstance(handler, TracingForwarder) for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        if logging.lastResort is not None and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


def instant_event(message: str) -> None:
    trace.get_current_span().add_event(message)


def get_monarch_tracer() -> trace.Tracer:
    return trace.get_tracer("roost")


def log_with_tracing(
    level: int, msg: object, *args: object, logger: logging.Logger | None = None, **options: Any
) -> None:
    options["stacklevel"] = options.get("stacklevel", 1) + 1
    (logger or logging.getLogger("roost")).log(level, msg, *args, **options)
    instant_event(str(msg) % args if args else str(msg))
