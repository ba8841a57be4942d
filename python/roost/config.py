"""Settings of the actor runtime. Procs get those that their spawner has when it spawns them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from roost._common import plugins

__all__ = [
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parametrize_config",
    "parametrize_config_pointwise",
]

F = TypeVar("F", bound=Callable[..., Any])

# A key that ends in `_timeout` takes a duration.
_DEFAULTS: Mapping[str, str | bool] = {
    "cleanup_timeout": "3s",
    "enable_log_forwarding": True,
    "host_silence_timeout": "30s",
    "mailbox_timeout": "10m",
    "mesh_attach_config_timeout": "1m",
    "process_exit_timeout": "5s",
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
    "rdma_ibverbs_target": "",
    "stop_actor_timeout": "10s",
}

# `enable_transport` sets this, and it has no default.
_TRANSPORT = "default_transport"

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1e-9: "ns",
        1e-6: "us",
        1e-3: "ms msec millis",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_DURATION_PART = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*([a-z]+)\s*")

_overrides: dict[str, Any] = {}


def configure(**settings: Any) -> None:
    """Changes settings for this process and the procs that it spawns from now on."""
    for key, value in settings.items():
        _check(key, value)
    _overrides.update(settings)


@contextlib.contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Changes settings for the length of a `with` block, and gives all that are then in force."""
    before = get_runtime_config()
    configure(**settings)
    try:
        yield get_global_config()
    finally:
        clear_runtime_config()
        _overrides.update(before)


def get_global_config() -> dict[str, Any]:
    """Gives all settings: the defaults, and over them what was configured."""
    return {**_DEFAULTS, **_overrides}


def get_runtime_config() -> dict[str, Any]:
    """Gives only the settings that were configured."""
    return dict(_overrides)


def clear_runtime_config() -> None:
    """Returns all settings to their defaults."""
    _overrides.clear()


def parametrize_config(**choices: Iterable[Any]) -> Callable[[F], F]:
    """Runs a pytest test under every combination of the settings."""
    return _under_each(list(choices), list(itertools.product(*choices.values())))


def parametrize_config_pointwise(**choices: Sequence[Any]) -> Callable[[F], F]:
    """Runs a pytest test under the first value of each setting, then the second, and so on."""
    if len({len(values) for values in choices.values()}) > 1:
        raise ValueError("every setting needs the same number of values")
    return _under_each(list(choices), list(zip(*choices.values(), strict=True)))


def _under_each(keys: Sequence[str], rows: Sequence[Sequence[Any]]) -> Callable[[F], F]:
    import pytest

    if not keys or not rows:
        raise ValueError("give at least one setting, and at least one value for each")
    cases = [dict(zip(keys, row, strict=True)) for row in rows]
    names = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]

    def decorate(test: F) -> F:
        def run(*args: Any, _roost_config: dict[str, Any], **kwargs: Any) -> Any:
            with configured(**_roost_config):
                return test(*args, **kwargs)

        async def run_async(*args: Any, _roost_config: dict[str, Any], **kwargs: Any) -> Any:
            with configured(**_roost_config):
                return await test(*args, **kwargs)

        wrapper: Any = functools.wraps(test)(
            run_async if inspect.iscoroutinefunction(test) else run
        )
        signature = inspect.signature(test)
        extra = inspect.Parameter("_roost_config", inspect.Parameter.KEYWORD_ONLY)
        wrapper.__signature__ = signature.replace(
            parameters=[*signature.parameters.values(), extra]
        )
        return cast(F, pytest.mark.parametrize("_roost_config", cases, ids=names)(wrapper))

    return decorate


def _check(key: str, value: Any) -> None:
    if key not in _DEFAULTS:
        if key == _TRANSPORT or key in (ignored := plugins.load("monarch").IGNORED_SETTINGS):
            return
        import difflib  # Late, since every template would pay for it.

        near = difflib.get_close_matches(key, [*_DEFAULTS, _TRANSPORT, *ignored], 1)
        hint = f"; did you mean {near[0]}?" if near else ""
        raise ValueError(f"invalid configuration key: `{key}`{hint}")
    if isinstance(_DEFAULTS[key], bool):
        if not isinstance(value, bool):
            raise TypeError(f"invalid value {value!r} for `{key}`; give True or False")
    elif not key.endswith("_timeout"):
        if not isinstance(value, str):
            raise TypeError(f"invalid value {value!r} for `{key}`; give a text")
    elif not isinstance(value, str) or _parse_duration(value) is None:
        raise TypeError(f"invalid value {value!r} for `{key}`; give a duration, such as '1m 30s'")


def _parse_duration(text: str) -> float | None:
    seconds, position = None, 0
    while (part := _DURATION_PART.match(text, position)) and part[2] in _UNITS:
        seconds, position = (seconds or 0) + float(part[1]) * _UNITS[part[2]], part.end()
    return seconds if position == len(text) else None


def duration_of(key: str) -> float:
    seconds = _parse_duration(_overrides.get(key, _DEFAULTS[key]))
    assert seconds is not None
    return seconds
