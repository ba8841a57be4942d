"""Medians with their spread. The peers' Python runs this too, so it needs no package."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

_MARK = "figures: "
_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "%": 1e-2, "MiB": 1, "": 1}


class Figure(float):
    """The median of some samples."""

    samples: list[float]

    def __new__(cls, samples: Iterable[float]) -> Figure:
        kept = list(samples)
        figure = super().__new__(cls, statistics.median(kept))
        figure.samples = kept
        return figure

    def per(self, count: float) -> Figure:
        return Figure(sample / count for sample in self.samples)

    def shown(self, unit: str = "") -> str:
        """With the quartiles, as in `58 µs (55 to 63)`."""
        size = abs(self) / _UNITS[unit]
        decimals = min(max(2 - math.floor(math.log10(size)), 0), 3) if size else 0

        def number(value: float) -> str:
            return f"{value / _UNITS[unit]:,.{decimals}f}"

        median = f"{number(self)} {unit}".strip()
        if len(self.samples) < 2:
            return median
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return f"{median} ({number(low)} to {number(high)})"


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(actions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Figure]:
    """The seconds of each, after one round that does not count."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for name in [*actions] * (rounds + 1):
        times[name].append(seconds_of(actions[name]))
    return {name: Figure(each[1:]) for name, each in times.items()}


def timed(action: Callable[[], object], rounds: int) -> Figure:
    return in_turns({"": action}, rounds)[""]


def packed(figures: Mapping[str, Figure]) -> dict[str, list[float]]:
    """For JSON and pickle."""
    return {name: figure.samples for name, figure in figures.items()}


def unpacked(samples: Mapping[str, list[float]]) -> dict[str, Figure]:
    return {name: Figure(each) for name, each in samples.items()}


def hand_over(figures: Mapping[str, Figure]) -> None:
    """To the parent, which is in `measured_by`."""
    print(f"\n{_MARK}{json.dumps(packed(figures))}", flush=True)


def measured_by(*command: object, **variables: str) -> dict[str, Figure]:
    """The peers print much else, and may fail while they shut down."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "OTEL_SDK_DISABLED": "true"}
    words, env = list(map(str, command)), os.environ | quiet | variables
    paths = str(Path(__file__).absolute().parent), env.get("PYTHONPATH")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # For the procs that Monarch starts.
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=1800)
    if _MARK not in done.stdout:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return unpacked(json.loads(done.stdout.partition(_MARK)[2].splitlines()[0]))


def verdict(name: str, figure: str, target: str, met: bool | None) -> None:
    word = "within the noise" if met is None else "met" if met else "MISSED"
    print(f"{name:58} {figure:>10}   target {target:8} {word}", flush=True)


def fraction(name: str, ours: float, theirs: float, target: int) -> None:
    figure = f"1/{theirs / ours:.1f}" if ours > 0 else "none"
    verdict(name, figure, f"1/{target}", ours * target <= theirs)
