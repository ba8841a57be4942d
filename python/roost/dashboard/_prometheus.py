"""Gives the newest numbers of some runs in Prometheus's text format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from roost._common.printable import printable
from roost.dashboard._run import LIVE_STATUSES, STATUSES, Run
from roost.dashboard._timeline import STATES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# These series have a gauge of their own, with this name and help text.
_GAUGES = {
    "loss": ("loss", "The loss of the last step."),
    "participants": ("participants", "The replicas whose work is in the last step."),
    "eval_loss": ("eval_loss", "The loss of the last evaluation."),
    "grad_norm": ("grad_norm", "The gradient norm of the last step."),
    "lr": ("learning_rate", "The learning rate of the last step."),
    "tokens_per_second": ("tokens_per_second", "The throughput of all replicas together."),
    "mfu": ("mfu_ratio", "Model FLOPs over the devices' peak."),
    "memory": ("memory_bytes", "The memory that the leader has logged."),
}


def metrics_of(runs: Sequence[Run]) -> bytes:
    return generate_latest(_RunCollector(runs))


class _RunCollector(Collector):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    def collect(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        for run in self._runs:
            for short, help, value, labels in _samples_of(run):
                if value is not None:
                    name, kind = f"roost_{short}", "counter" if "_total" in short else "gauge"
                    metric = metrics.setdefault(
                        name, Metric(name.removesuffix("_total"), help, kind)
                    )
                    metric.add_sample(name, {"run": run.name, **labels}, value)
        return list(metrics.values())


def _samples_of(run: Run) -> Iterator[tuple[str, str, float | None, dict[str, str]]]:
    """Yields the name, help text, value and labels of each sample."""
    status = run.status()
    history, costs, now = run.history, run.history.costs, run.now(status)
    for each in STATUSES:
        yield "status", "1 for the state that the job is in.", each == status, {"status": each}
    yield "step", "The last step that was committed. A resume takes it back.", history.step, {}
    yield "last_step_timestamp_seconds", "When that step was logged.", history.last_step_time, {}
    yield "checkpoint_step", "The step of the newest checkpoint.", history.checkpoint, {}
    yield "goodput_ratio", "The part of the time that was not lost.", costs.goodput(now), {}
    yield "lost_seconds", "The time that faults and resumes have cost.", costs.seconds_lost(now), {}
    states = Counter(map(history.timeline.state_of, history.timeline.replicas()))
    for state in STATES:
        count = states[state] if status in LIVE_STATUSES else 0
        yield "replicas", "The number of replicas in each state.", count, {"state": state}
    # It is there from 0 on, or Prometheus would see no increase at the first fault.
    yield "faults_total", "The number of faults so far.", len(costs.incidents), {}
    # Two names may be the same once they are escaped, and a series must not repeat.
    for name, value in {printable(name): history.last(name) for name in history.series}.items():
        if name in _GAUGES:
            yield *_GAUGES[name], value, {}
        else:
            yield "logged", "A value that was given to step.log.", value, {"name": name}
