"""A trainer's memory in each mode against DDP's, and whether a job's stays level."""

from __future__ import annotations

import time

import psutil
from figures import Figure, verdict
from fleet import REPLICAS, Fleet, fleet_of
from jobs import read_events, wait_for

WIDTH = 4096
GRADIENT_BYTES = 4 * WIDTH * WIDTH * 4
MODES: dict[str, tuple[tuple[object, ...], tuple[object, ...]]] = {
    "exact, 1 share each": ((), ()),
    "exact, 4 shares each": (("--shares-each", 4), ()),
    "elastic, 1 share each": ((), ("--batch", "elastic")),
    "LocalSGD": ((), ("--sync", "localsgd", "--sync-every", 4)),
    "DiLoCo": ((), ("--sync", "diloco", "--sync-every", 4)),
    "DiLoCo, 4 fragments": ((), ("--sync", "diloco", "--sync-every", 4, "--sync-fragments", 4)),
}
STEPS, RESTARTS = 10_000, 100


def footprint(pid: int) -> int:
    """Its proportional share of all but mapped files, so shared vectors count once in the job."""
    with open(f"/proc/{pid}/smaps_rollup") as rollup:  # noqa: PTH123
        fields = {line.split()[0]: line.split()[1] for line in rollup}
    return (int(fields["Pss_Anon:"]) + int(fields["Pss_Shmem:"])) * 1024


def peak_of(fleet: Fleet) -> Figure:
    """Each replica's highest, in some steps."""
    pids = [fleet.pid(replica) for replica in range(REPLICAS)]
    peaks, goal = dict.fromkeys(pids, 0), len(fleet.times()) + 8
    while len(fleet.times()) < goal:
        peaks = {pid: max(peak, footprint(pid)) for pid, peak in peaks.items()}
        time.sleep(0.01)
    return Figure(peaks.values())


def growth_with_model(
    system: str, arguments: tuple[object, ...], flags: tuple[object, ...]
) -> Figure:
    """In sizes of the gradient. A tiny model's figure is taken off, as the interpreter's own."""
    peaks = []
    for width in (8, WIDTH):
        with fleet_of(system, "--width", width, *arguments, flags=flags) as fleet:
            peaks.append(peak_of(fleet))
    return Figure(peak - peaks[0] for peak in peaks[1].samples).per(GRADIENT_BYTES)


def check_level() -> None:
    tiny = ("--width", 128, "--seconds", 0)
    with fleet_of("roost", *tiny, flags=("--checkpoint-every", 500)) as fleet:
        job = psutil.Process(fleet.pid(0)).parents()[1]
        totals = []
        for restart in range(1, RESTARTS + 1):
            wait_for(lambda n=restart: len(fleet.times()) >= n * STEPS // RESTARTS)  # type: ignore[misc]
            assert fleet.kill(1 + restart % (REPLICAS - 1))
            wait_for(lambda n=restart: len(read_events(fleet.folder / "run", "healed")) >= n)  # type: ignore[misc]
            if restart % 20 == 0:
                totals.append(sum(footprint(p.pid) for p in (job, *job.children(recursive=True))))
                print(
                    f"after {len(fleet.times()):6} steps and {restart:3} restarts: the job has "
                    f"{totals[-1] / 2**20:.0f} MiB, and the replica that lives through all "
                    f"{footprint(fleet.pid(0)) / 2**20:.0f}",
                    flush=True,
                )
    ratio = totals[-1] / totals[0]
    verdict("the job's memory, last over first", f"{ratio:.3f}", "1.05", ratio <= 1.05)


def main() -> None:
    ddp = growth_with_model("ddp", (), ())
    print(f"{'DDP':24} {ddp.shown()} gradients, the weights included", flush=True)
    for name, (arguments, flags) in MODES.items():
        more = Figure(each - ddp for each in growth_with_model("roost", arguments, flags).samples)
        print(f"{name:24} {more.shown()} more", flush=True)
    check_level()


if __name__ == "__main__":
    main()
