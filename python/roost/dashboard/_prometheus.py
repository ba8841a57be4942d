"""The newest numbers of some runs, for Prometheus."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from roost._common.printable import printable
from roost.dashboard._lanes import STATES
from roost.dashboard._run import STATUSES, Run

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GAUGES_OF_SERIES = {
    "loss": ("loss", "Of the last step."),
    "participants": ("participants", "Replicas whose work is in the last step."),
    "eval_loss": ("eval_loss", "Of the last evaluation."),
    "grad_norm": ("grad_norm", "Of the last step."),
    "lr": ("learning_rate", "Of the last step."),
    "tokens_per_second": ("tokens_per_second", "Of all replicas together."),
    "mfu": ("mfu_ratio", "Model FLOPs over the devices' peak."),
    "memory": ("memory_bytes", "As the leader has logged it."),
}


def metrics_of(runs: Sequence[Run]) -> bytes:
    return generate_latest(_Snapshot(runs))


class _Snapshot(Collector):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for run in runs:
            self._add_run(run)

    def collect(self) -> Iterator[Metric]:
        yield from self._families.values()

    def _add_run(self, run: Run) -> None:
        status = run.status()
        history, costs = run.history, run.history.costs
        now = time.time() if status == "running" else history.latest

        def add(name: str, help: str, value: float | None, /, **more: str) -> None:
            if value is not None:
                self._add(name, help, value, {"run": run.name, **more})

        for each in STATUSES:
            add("status", "1 for the state that the job is in.", each == status, status=each)
        add("step", "The last that was committed. A resume takes it back.", history.step)
        for stepped in history.step_times[-1:]:
            add("last_step_timestamp_seconds", "When the last step was logged.", stepped)
        add("checkpoint_step", "Of the newest checkpoint.", history.checkpoint)
        add("goodput_ratio", "The part of the time that was not lost.", costs.goodput(now))
        add("lost_seconds", "What faults and resumes have cost.", costs.seconds_lost(now))
        states = Counter(map(history.lanes.state_of, history.lanes.replicas()))
        for state in STATES:
            count = states[state] if status in ("running", "detached") else 0
            add("replicas", "How many are in each state.", count, state=state)
        # From 0, or Prometheus would see no increase at the first fault.
        add("faults_total", "Faults so far.", len(costs.incidents))
        # Two names may be spelled out alike, and a series must not repeat.
        for name, value in {printable(name): history.last(name) for name in history.series}.items():
            if name in _GAUGES_OF_SERIES:
                add(*_GAUGES_OF_SERIES[name], value)
            else:
                add("logged", "Given to step.log.", value, name=name)

    def _add(self, name: str, help: str, value: float, labels: dict[str, str]) -> None:
        if name not in self._families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            self._families[name] = kind(f"roost_{name}", help, labels=list(labels))
        self._families[name].add_metric(list(labels.values()), value)
