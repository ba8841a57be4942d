"""Spans and metrics through OpenTelemetry. They go where the process's own providers send them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter


F = TypeVar("F", bound=Callable[..., Any])


def span(name: str) -> AbstractContextManager[Any]:
    """Gives a context that is recorded as an OpenTelemetry span of that name."""
    from opentelemetry import trace  # Late, as most procs never need it.

    return trace.get_tracer("roost").start_as_current_span(name)


def get_meter() -> Meter:
    """Gives Roost's OpenTelemetry meter."""
    from opentelemetry import metrics

    return metrics.get_meter("roost")


@overload
def traced(function: F, /, *, name: str | None = None) -> F: ...
@overload
def traced(*, name: str | None = None) -> Callable[[F], F]: ...
def traced(function: Any = None, /, *, name: str | None = None) -> Any:
    """Decorates a function, so that each call is a span.

    That is called `name`, or after the function.
    """
    if function is None:
        return functools.partial(traced, name=name)
    label = name or function.__name__

    def run(*args: Any, **kwargs: Any) -> Any:
        with span(label):
            return function(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with span(label):
            return await function(*args, **kwargs)

    wrapper = run_async if inspect.iscoroutinefunction(function) else run
    return functools.wraps(function)(cast(Any, wrapper))
