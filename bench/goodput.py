"""Goodput: the shares that get into the weights through regular kills, of those without any.

Usage: goodput.py PEERS_PYTHON [PART...]. A part is `away`, or the name of a system. Run it on a
machine that does nothing else, in a network namespace.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from figures import verdict
from fleet import REPLICAS, Fleet, fleet_of
from jobs import wait_for
from projection import Cost, medians, print_projection

# By seconds between kills: how many there are, and Roost's target.
RATES = {60: (3, 0.99), 15: (6, 0.97), 5: (12, 0.92)}
CALM_SECONDS = 15
SYSTEMS: dict[str, tuple[str, tuple[object, ...], tuple[object, ...]]] = {
    "elastic": ("roost", (), ("--batch", "elastic")),
    "exact": ("roost", (), ()),
    "exact-12": ("roost", ("--shares-each", 3), ()),  # Twelve shares, which three can divide.
    "torchft": ("torchft", (), ()),
    "torchft-tuned": ("torchft", ("--tuned", "--gloo-timeout", 1), ()),
    "torchrun": ("torchrun", (), ()),
}


@dataclass(frozen=True)
class Outcome:
    calm: tuple[float, float]
    """Shares a second before the kills and after them."""
    by_period: list[float]
    kills: int
    costs: list[Cost]
    has_lost_its_state: bool

    @property
    def goodput(self) -> float:
        return statistics.mean(self.by_period) / statistics.mean(self.calm)

    def reaches(self, target: float) -> bool | None:
        """None if that depends on which calm is the measure."""
        before, after = (statistics.mean(self.by_period) >= target * calm for calm in self.calm)
        return before if before == after else None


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


def cost_of(fleet: Fleet, victim: int, when: float, period: float, usual: float) -> Cost | None:
    """None unless the victim was training before, and the job is whole before the next kill."""
    steps = fleet.steps(victim)
    dead = [step for step in steps if step.time < when][-1]
    back = next((s.time for s in steps if s.time > when and s.pid != dead.pid), math.inf)
    if when - dead.time > 3 * usual or back + 3 * usual > when + period:
        return None
    times = fleet.times((victim + 1) % REPLICAS)
    first, last = bisect.bisect(times, when) - 1, bisect.bisect(times, back)
    return Cost(stall=times[last] - times[first] - usual * (last - first), outage=back - when)


def measure(fleet: Fleet, period: int, count: int) -> Outcome:
    """The replicas are killed in turn, each at the start of a period."""
    before, usual = calm_rate(fleet), fleet.usual_step(10)
    start, kills = time.time(), {}
    for number in range(count):
        if fleet.kill(number % REPLICAS):
            kills[time.time()] = number % REPLICAS
        supervise_until(fleet, start + (number + 1) * period)
    after = calm_rate(fleet)

    # The most that any weights have held, so that what is rolled back counts once.
    steps = [step for replica in range(REPLICAS) for step in fleet.steps(replica)]
    edges = (start + number * period for number in range(count + 1))
    reached = [max(step.shares for step in steps if step.time <= edge) for edge in edges]
    costs = (cost_of(fleet, victim, when, period, usual) for when, victim in kills.items())
    return Outcome(
        calm=(before, after),
        by_period=[(b - a) / period for a, b in itertools.pairwise(reached)],
        kills=len(kills),
        costs=[cost for cost in costs if cost is not None],
        has_lost_its_state=any(s.time > start and s.shares < reached[0] / 2 for s in steps),
    )


def through_kills(name: str, peer: str) -> dict[int, Outcome]:
    system, arguments, flags = SYSTEMS[name]
    size = 3 if "--shares-each" in arguments else 1  # Of a replica's batch, in shares.
    outcomes = {}
    for period, (count, _) in RATES.items():
        python = peer if system == "torchft" else sys.executable
        with fleet_of(system, *arguments, flags=flags, python=python) as fleet:
            outcomes[period] = it = measure(fleet, period, count)
        calm, note = statistics.mean(it.calm), ", and lost its state" * it.has_lost_its_state
        cells = (
            *(name, f"{period} s", f"{it.kills} of {count}", f"{it.goodput:.1%}{note}"),
            f"{min(it.by_period) / calm:.1%} to {max(it.by_period) / calm:.1%}",
            f"{it.goodput * calm / size:.1f}",
            ", ".join(f"{rate / size:.1f}" for rate in it.calm),
            f"{len(it.costs)} of {it.kills}",
            *(each.shown("s") for each in (medians(it.costs) if it.costs else ())),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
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
    if unknown := set(parts) - {*SYSTEMS, "away"}:
        sys.exit(f"no such part: {', '.join(unknown)}")
    columns = "a kill every,kills,goodput,by period,batches/s,calm,back in time,stall,outage"
    print(f"| | {columns.replace(',', ' | ')} |\n{'|---' * 10}|")
    names = [name for name in SYSTEMS if name in parts or not parts]
    results = {name: through_kills(name, str(Path(peer).absolute())) for name in names}
    ours = [name for name in names if SYSTEMS[name][0] == "roost"]
    for name, (period, (_, target)) in itertools.product(ours, RATES.items()):
        goodput, case = results[name][period].goodput, f"{name}, a kill every {period} s"
        verdict(case, f"{goodput:.1%}", f"{target:.0%}", results[name][period].reaches(target))
        if peers := [results[other][period].goodput for other in names if other not in ours]:
            verdict(f"{case}: the best peer", f"{max(peers):.1%}", "less", max(peers) < goodput)
    if "away" in parts or not parts:
        while_one_is_away()
    costs = {name: [c for it in results[name].values() for c in it.costs] for name in names}
    print_projection({name: each for name, each in costs.items() if each})


if __name__ == "__main__":
    main(*sys.argv[1:])
