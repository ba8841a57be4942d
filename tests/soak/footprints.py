"""What a job's processes hold, and whether that grows."""

import collections
import contextlib
import statistics
from pathlib import Path

import psutil

# By how much the last third of a soak may exceed the middle one. The first is for warming up.
ALLOWED = {"processes": 0, "threads": 0, "descriptors": 0, "segments": 0, "MiB": 1}
ALLOWED_SHARE_OF_MEMORY = 0.02


def footprint(processes):
    total, segments = dict.fromkeys(ALLOWED, 0), set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            folder = Path("/proc", str(process.pid))
            mappings = map(str.split, (folder / "maps").read_text().splitlines())
            segments |= {(each[3], each[4]) for each in mappings if each[1].endswith("s")}
            # Not the proportional size, which moves with what other processes share.
            status = dict(line.split(":") for line in (folder / "status").read_text().splitlines())
            kibibytes = (int(status.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem"))
            total["MiB"] += sum(kibibytes) / 1024
            total["processes"] += 1
            total["threads"] += int(status["Threads"])
            total["descriptors"] += process.num_fds()
    return {**total, "segments": len(segments)}


def longest_lives(samples):
    """Each sample has footprints by name and life. One life says nothing of another's growth."""
    lives = collections.defaultdict(list)
    for sample in samples:
        for life, each in sample.items():
            lives[life].append(each)
    return {key[0]: lives[key] for key in sorted(lives, key=lambda key: len(lives[key]))}


def growth(lives):
    """Prints each group's medians by thirds, and returns what has grown."""
    grown = []
    print(f"\n| by thirds | samples | {' | '.join(ALLOWED)} |\n|---|---|{'---|' * len(ALLOWED)}")
    for group, samples in lives.items():
        third = len(samples) // 3
        assert third >= 3, f"the soak was too short to judge the growth of {group}"
        assert all(each["processes"] for each in samples)
        thirds = samples[:third], samples[third:-third], samples[-third:]
        cells = [str(len(samples))]
        for name, allowed in ALLOWED.items():
            _, middle, last = values = [[each[name] for each in part] for part in thirds]
            cells.append(", ".join(f"{statistics.median(part):.0f}" for part in values))
            # The counts depend on where the lighthouse is, and who has last been a donor.
            usual = max(middle)
            if name == "MiB":
                usual = statistics.median(middle) * (1 + ALLOWED_SHARE_OF_MEMORY)
            if statistics.median(last) > usual + allowed:
                grown.append(f"{name} of {group}")
        print(f"| {group} | {' | '.join(cells)} |")
    return grown
