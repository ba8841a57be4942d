"""Whether Roost's costs stay level: from 16 to 256 procs, and over a million calls."""

from __future__ import annotations

import os
import statistics

from actor_cases import Meshes, now, proportional_mib
from figures import Figure, timed


def over_procs(runtime: Meshes) -> None:
    print("| procs | spawn, per proc | call, per proc | PSS of a proc |\n|---|---|---|---|")
    for count in (16, 64, 256):
        start = now()
        procs = runtime.api.this_host().spawn_procs({"n": count})
        group = procs.spawn("subject", runtime.actor_class())
        pids = runtime.call_all(group, "pid")
        spawn = (now() - start) / count
        call = timed(lambda: runtime.call_all(group, "echo", 1), 200).per(count)  # noqa: B023
        memory = statistics.median(map(proportional_mib, pids))
        print(f"| {count} | {spawn * 1e3:.1f} ms | {call.shown('µs')} | {memory:.1f} MiB |")
        procs.stop().get()


def over_calls(runtime: Meshes) -> None:
    print("\n| calls so far | round trip | PSS of the caller | of the callee |\n|---|---|---|---|")
    actor = runtime.spawn(1)
    pid, echo = actor.pid.call_one().get(), actor.echo.call_one
    for tenth in range(1, 11):
        seconds = Figure(float(timed(lambda: echo(1).get(), 999)) for _ in range(100))
        if tenth in (1, 5, 10):
            memory = " | ".join(f"{proportional_mib(each):.1f} MiB" for each in (os.getpid(), pid))
            print(f"| {tenth * 100_000:,} | {seconds.shown('µs')} | {memory} |")


if __name__ == "__main__":
    roost = Meshes("roost")
    roost.call_all(roost.spawn(1), "pid")  # Starts the template, which is not a cost per proc.
    over_procs(roost)
    over_calls(roost)
