"""Reduces curves and timelines to what a screen can show, without losing what stands out."""

from __future__ import annotations

import bisect
import itertools
import math
from array import array
from typing import Any, NamedTuple

import numpy as np

from roost.dashboard._timeline import STATES, Span


class Window(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


def downsample_curve(
    xs: array[Any], ys: array[float], window: Window, buckets: int
) -> dict[str, list[float]]:
    """Keeps each bucket's lowest and highest point, its mean, and its first non-finite point."""
    # One more point is taken at each side, so that the line reaches the edges.
    first = max(bisect.bisect_left(xs, window.low) - 1, 0)
    last = bisect.bisect_right(xs, window.high) + 1
    # The slices are copies. An array whose memory NumPy refers to could not grow.
    x, y = np.asarray(xs[first:last]), np.asarray(ys[first:last])
    non_finite = x[:0]
    if not (finite := np.isfinite(y)).all():
        non_finite, x, y = x[~finite], x[finite], y[finite]
        slots = (non_finite - non_finite[0]) / max(non_finite[-1] - non_finite[0], 1) * buckets
        non_finite = non_finite[np.unique(slots.astype(int), return_index=True)[1]]
    curve = {"non_finite": non_finite.tolist()}
    if len(x) <= 2 * buckets:
        return curve | {"x": x.tolist(), "y": y.tolist()}
    size = math.ceil(len(x) / buckets)
    starts, rows = np.arange(0, len(x), size), math.ceil(len(x) / size)
    grid = np.pad(y, (0, rows * size - len(y)), mode="edge").reshape(rows, size)
    extremes = [starts + grid.argmin(1), starts + grid.argmax(1), [0, len(x) - 1]]
    kept = np.unique(np.concatenate(extremes))
    counts = np.diff(starts, append=len(x))
    with np.errstate(over="ignore", invalid="ignore"):
        means = np.nan_to_num(np.add.reduceat(y, starts) / counts)
    return curve | {
        "x": x[kept].tolist(),
        "y": y[kept].tolist(),
        "mean_x": x[starts + counts // 2].tolist(),
        "mean_y": means.tolist(),
    }


def downsample_spans(spans: list[Span], window: Window, most: int) -> list[Span]:
    """If there are too many spans, each slice of the time shows the worst state in it."""
    spans = [
        Span(max(start, window.low), min(end, window.high), state)
        for start, end, state in spans
        if end >= window.low and start <= window.high
    ]
    if len(spans) <= most:
        return spans
    origin = spans[0].start
    width = (spans[-1].end - origin) / most or 1
    worst = [-1] * most
    for start, end, state in spans:
        first, last = (min(int((time - origin) / width), most - 1) for time in (start, end))
        for slot in range(first, last + 1):
            worst[slot] = max(worst[slot], STATES.index(state))
    merged, slot = [], 0
    for rank, alike in itertools.groupby(worst):
        start, slot = origin + slot * width, slot + len(list(alike))
        if rank >= 0:
            merged.append(Span(start, origin + slot * width, STATES[rank]))
    return merged
