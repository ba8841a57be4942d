"""Goodput: the shares that get into the weights through regular kills, of those without any.

Usage: goodput.py PEERS_PYTHON [PART...]. A part is `away`, or the name of a system. Run it on a
machine that does nothing else, in a network namespace.
"""

from __future__ import annotations

import itertools
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from figures import Figure, verdict
from fleet import REPLICAS, Fleet, fleet_of
from jobs import wait_for
from projection import Costs, print_projection

# By seconds between kills: how many there are, and Roost's target.
RATES = {60: (3, 0.99), 15: (6, 0.97), 5: (12, 0.92)}
CALM_SECONDS = 15
SYSTEMS: dict[str, tuple[str, tuple[object, ...], tuple[object, ...]]] = {
    "elastic": ("roost", (), ("--batch", "elastic")),
    "exact": ("roost", ("--shares-each", 3), ()),
    "torchft": ("torchft", (), ()),
    "torchft-tuned": ("torchft", ("--tuned",), ()),
    "torchrun": ("torchrun", (), ()),
}


@dataclass(frozen=True)
class Outcome:
    calm: float
    """Shares a second, like the next two."""
    whole: float
    by_period: list[float]
    kills: int
    costs: Costs

    @property
    def goodput(self) -> float:
        return self.whole / self.calm


def calm_rate(fleet: Fleet, replicas: int = REPLICAS) -> float:
    """Shares a second, once all are training."""

    def have_all_stepped(since: float = time.time()) -> bool:
        fleet.start_missing()
        return all(sum(t > since for t in fleet.times(each)) > 5 for each in range(replicas))

    wait_for(have_all_stepped, patience=600)
    start = time.time()
    time.sleep(CALM_SECONDS)
    first, *_, last = (step for step in fleet.steps() if step.time > start)
    return (last.shares - first.shares) / (last.time - first.time)


def supervise_until(fleet: Fleet, deadline: float) -> None:
    while (left := deadline - time.time()) > 0:
        fleet.start_missing()
        time.sleep(min(left, 0.05))


def costs_of(fleet: Fleet, kills: dict[float, int], period: float, usual: float) -> Costs:
    stalls, outages = [], []
    for when, victim in kills.items():
        times = fleet.times((victim + 1) % REPLICAS)
        gaps = (b - a for a, b in itertools.pairwise(times) if b > when and a < when + period / 2)
        stalls.append(max(gaps) - usual)
        steps = fleet.steps(victim)
        dead = [step.pid for step in steps if step.time < when][-1]
        outages.append(next(s.time for s in steps if s.time > when and s.pid != dead) - when)
    return Costs(Figure(stalls), Figure(outages))


def measure(fleet: Fleet, period: int, count: int) -> Outcome:
    """The replicas are killed in turn, each in the middle of a period."""
    before, usual = calm_rate(fleet), fleet.usual_step(10)
    start, kills = time.time(), {}
    for number in range(count):
        supervise_until(fleet, start + (number + 0.5) * period)
        if fleet.kill(number % REPLICAS):
            kills[time.time()] = number % REPLICAS
    supervise_until(fleet, start + count * period)
    after = calm_rate(fleet)

    # The most that any weights have held, so that what is rolled back counts once.
    steps = [step for replica in range(REPLICAS) for step in fleet.steps(replica)]
    edges = (start + number * period for number in range(count + 1))
    reached = [max(step.shares for step in steps if step.time <= edge) for edge in edges]
    return Outcome(
        calm=(before + after) / 2,
        whole=(reached[-1] - reached[0]) / (count * period),
        by_period=[(b - a) / period for a, b in itertools.pairwise(reached)],
        kills=len(kills),
        costs=costs_of(fleet, kills, period, usual),
    )


def through_kills(name: str, peer: str) -> dict[int, Outcome]:
    system, arguments, flags = SYSTEMS[name]
    size = 3 if "--shares-each" in arguments else 1  # Of a replica's batch, in shares.
    outcomes = {}
    for period, (count, _) in RATES.items():
        python = peer if system == "torchft" else sys.executable
        with fleet_of(system, *arguments, flags=flags, python=python) as fleet:
            outcomes[period] = it = measure(fleet, period, count)
        least, most = min(it.by_period) / it.calm, max(it.by_period) / it.calm
        print(
            f"| {name} | {period} s | {it.kills} of {count} | "
            f"{it.goodput:.1%} ({least:.1%} to {most:.1%}) | "
            f"{it.whole / size:.1f} of {it.calm / size:.1f} | "
            f"{it.costs.stall.shown('s')} | {it.costs.outage.shown('s')} |",
            flush=True,
        )
    return outcomes


def while_one_is_away() -> None:
    print("\n| three replicas of four | shares | rate, of the whole job's | by the arithmetic |")
    print("|---|---|---|---|")
    for batch, each in (("elastic", 1), ("exact", 1), ("exact", 3), ("exact", 4)):
        flags = ("--batch", batch, "--max-restarts", 0)
        with fleet_of("roost", "--shares-each", each, flags=flags) as fleet:
            whole = calm_rate(fleet)
            fleet.kill(REPLICAS - 1)
            rate = calm_rate(fleet, REPLICAS - 1) / whole
        shares, left = each * REPLICAS, REPLICAS - 1
        ideal = left / REPLICAS if batch == "elastic" else each / math.ceil(shares / left)
        print(f"| {batch} | {shares} | {rate:.0%} | {ideal:.0%} |", flush=True)


def main(peer: str, *parts: str) -> None:
    print("| | a kill every | kills | goodput | batches a second | stall | outage |")
    print("|---|---|---|---|---|---|---|")
    names = [name for name in SYSTEMS if name in parts or not parts]
    results = {name: through_kills(name, str(Path(peer).absolute())) for name in names}
    for period, outcome in results.get("elastic", {}).items():
        ours, target = outcome.goodput, RATES[period][1]
        peers = [results[name][period].goodput for name in names if SYSTEMS[name][0] != "roost"]
        is_met = ours >= target and ours > max(peers, default=0)
        verdict(f"elastic, a kill every {period} s", f"{ours:.1%}", f"{target:.0%}, first", is_met)
    if "away" in parts or not parts:
        while_one_is_away()
    print_projection({name: outcomes[max(RATES)].costs for name, outcomes in results.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
